"""A router with tenants. Each tenant's key is `key-of-` and its name."""

import yaml


def key_of(name):
    return {"authorization": f"Bearer key-of-{name}"}


def write_tenants(path, **tenants):
    listed = [{"name": name, "keys": [f"key-of-{name}"], **fields} for name, fields in tenants.items()]
    path.write_text(yaml.safe_dump({"tenants": listed}))
    return str(path)


async def usage_by_tenant(gateway):
    return {each.pop("name"): each for each in (await gateway.admin.get("/admin/tenants")).json()["tenants"]}
