from tests.support.served import api, engine, start  # noqa: F401
