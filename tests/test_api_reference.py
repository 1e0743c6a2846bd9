from docs import make_api


def test_the_api_reference_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.render(), "run: python docs/make_api.py"
