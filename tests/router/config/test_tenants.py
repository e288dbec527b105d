import hashlib
import json

import pytest

from kvrouter.router.cli.settings_flags import describe
from kvrouter.router.config.load import load_settings
from kvrouter.router.config.tenants import Tenant, digest_of
from kvrouter.router.config.values import ConfigError


def load(folder, text, **flags):
    (folder / "router.yaml").write_text(text)
    return load_settings({"config": str(folder / "router.yaml"), **flags}, {"SEARCH_KEY": "hush-env"})


def test_only_a_name_and_keys_are_needed(tmp_path):
    [tenant] = load(tmp_path, "tenants:\n- {name: search, keys: hush}").tenants
    assert tenant == Tenant(
        "search", frozenset([digest_of(b"hush")]), (), 1, 0, None, None, None, None, "private"
    )


@pytest.mark.parametrize("saved", [b"hush-a\nhush-b\n", b"\xef\xbb\xbfhush-a \r\n\r\n# old\r\nhush-b"])
def test_every_form_of_key_gives_a_digest(tmp_path, saved):
    (tmp_path / "keys").write_bytes(saved)
    digest = hashlib.sha256(b"hush-digest").hexdigest().upper()
    settings = load(
        tmp_path,
        f"""
tenants:
  - name: search
    keys:
      - 0123
      - ${{SEARCH_KEY}}
      - sha256:{digest}
      - file: keys
    Max-Priority: -2
    share: 0.5
    models: [a, b]
    cache: Shared
""",
    )
    [tenant] = settings.tenants
    assert tenant.keys == set(map(digest_of, (b"0123", b"hush-env", b"hush-digest", b"hush-a", b"hush-b")))
    assert (tenant.max_priority, tenant.share, tenant.models, tenant.cache) == (-2, 0.5, {"a", "b"}, "shared")
    [shown] = json.loads(describe(settings))["tenants"]
    assert (shown["keys"], shown["key_files"]) == ("(5 set)", [str(tmp_path / "keys")])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tenants:", "line 1: tenants takes a list"),
        ("tenants:\n  search: {keys: hush}", "line 1: tenants takes a list"),
        ("tenants:\n- name: a", "line 2: this tenant has no 'keys'"),
        ("tenants:\n- name: a\n  keys:", "line 3: a key is empty"),
        ("tenants:\n- name: a b\n  keys: hush", "line 2: name: 'a b' must be letters"),
        (
            "tenants:\n- name: a\n  keys: hush\n  shares: 2",
            "line 4: unknown field of a tenant; did you mean 'share'",
        ),
        ("tenants:\n- name: a\n  keys: hush\n  share: 0", "line 4: share: '0' is not a number above 0"),
        ("tenants:\n- name: a\n  keys: hush\n  max_concurrent: 1.5", "not a whole number above 0"),
        ("tenants:\n- name: a\n  keys: sha256:hush", "64 hexadecimal digits"),
        (f"tenants:\n- name: a\n  keys: sha256:{hashlib.sha256().hexdigest()}", "digest of an empty key"),
        ("tenants:\n- name: a\n  keys:\n  - sha256: hush", "sha256:HEX with no space"),
        ("tenants:\n- name: a\n  keys: ['file:hush']", "{file: PATH} with no quotes"),
        ("tenants:\n- name: a\n  keys: {file: missing}", "line 3: keys: cannot read"),
        ("tenants:\n- {name: a, keys: hush}\n- {name: a, keys: other}", "name 'a' is already used by"),
        (
            "tenants:\n- {name: a, keys: hush}\n- {name: b, keys: hush}",
            "of tenant 'b' is already used by tenant 'a'",
        ),
        ("api_key: hush\ntenants:\n- {name: a, keys: hush}", "of tenant 'a' is already used by api_key"),
        ("api_key: hush\ntenants:\n- {name: default, keys: other}", "'default' is already used by api_key"),
    ],
)
def test_a_mistake_is_named_without_repeating_a_key(tmp_path, text, words):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, text)
    assert words in str(raised.value)
    assert "hush" not in str(raised.value)
