from tests.support.loading import hub_cache  # noqa: F401 (it keeps these tests offline)
