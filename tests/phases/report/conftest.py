import pytest

DRAWN = ("result_plots.comparison", "result_plots.overview")


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch, request):
    for plot in () if "real_plots" in request.fixturenames else DRAWN:
        monkeypatch.setattr(f"grpoctl.reporting.{plot}", lambda *_, **__: b"a picture")
