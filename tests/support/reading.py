"""The prompt reader of a running router, without its HTTP server."""

import json
import shutil

from kvrouter.router.app.router import Router
from kvrouter.router.config.load import load_settings
from kvrouter.router.protocol.apis import APIS
from kvrouter.router.protocol.body import Body
from tests.support.waiting import eventually


class Reading:
    async def start(self, rig, *urls, tokenizer=None, **config):
        """With one simulated engine, unless workers are given."""
        self.engine = None if urls else await rig.engine(**config)
        flags = {"worker": list(urls) or [self.engine.url]}
        self.router = Router(load_settings(flags | ({"tokenizer": str(tokenizer)} if tokenizer else {}), {}))
        rig.stack.push_async_callback(self.router.close)
        await eventually(lambda: self.router.why_not_ready() is None)
        await eventually(lambda: all(each.state == "ready" for each in self.router.fleet.workers))
        self.reader = self.router.prompts
        return self

    async def __call__(self, api, **request):
        (api,) = [each for each in APIS.values() if each.name == api]
        pool = self.router.fleet.catalog.pool("sim")
        (prompt,) = (await self.reader.read(Body(json.dumps(request).encode()), api, pool)).values()
        return prompt

    def warning(self, reason):
        self.reader.follow_fleet()
        return next(iter(self.router.fleet.workers)).warnings.get(reason)


def with_template(tokenizer_dir, folder, template):
    """A copy of a tokenizer with another chat template, or with none."""
    shutil.copytree(tokenizer_dir, folder, dirs_exist_ok=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder
