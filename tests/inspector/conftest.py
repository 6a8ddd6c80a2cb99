from tests.inspector.browser import page  # noqa: F401
from tests.support.served import api, engine, start  # noqa: F401
