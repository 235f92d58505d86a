import pytest

from fluxnets import settings
from fluxnets.errors import UserError


class Model(settings.Settings):
    hidden: int = 8
    rate: float = 0.1


class Job(settings.Settings):
    run: str
    features: tuple[str, ...] = ("met",)
    model: Model = Model()


def load(*sources):
    return settings.validate(Job, settings.merge(sources))


def test_later_sources_win_key_by_key(tmp_path):
    (tmp_path / "a.yaml").write_text("run: a\nfeatures: [met, prec]\nmodel: {hidden: 1, rate: 1e-3}")
    job = load(tmp_path / "a.yaml", {"model": {"hidden": 2}, "run": "b"}, "features=[EVI]", "run=2024")
    assert job == Job(run="2024", features=("EVI",), model=Model(hidden=2, rate=0.001))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_read(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("run: Hyytiälä", encoding=encoding)
    assert load(tmp_path / "a.yaml").run == "Hyytiälä"


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["run=a", "model.hiden=3"], "model: unknown key 'hiden'. Did you mean 'hidden'?"),
        (["run=a", "model.hidden=many"], "model.hidden=many"),
        (["run=a", "model.rate=.nan"], "model.rate=.nan"),
        (["features=[met"], "Cannot read the settings in features=[met"),
        (["absent.yaml"], "'absent.yaml' is neither"),
        ([], "run is required"),
    ],
)
def test_a_mistake_is_named(sources, message):
    with pytest.raises(UserError) as caught:
        load(*sources)
    assert message in str(caught.value)


@pytest.mark.parametrize("content", [b"run: [a", b"- a", b"run: a\nrun: b", b"run: \xe4\xff", b"3", b"a:\n\tb: 1"])
def test_bad_yaml_names_its_file(tmp_path, content):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(UserError, match=r"bad\.yaml"):
        load(tmp_path / "bad.yaml")


def test_differences_name_nested_keys():
    found = settings.differences({"a": 1, "model": {"b": 2, "c": 3}}, {"a": 1, "model": {"b": 4, "c": 3}, "d": 5})
    assert found == ["model.b was 2, now 4", "d was None, now 5"]


@pytest.mark.parametrize("text", ["001", "1.10", "no", "a: b #c", "${nowhere}"])
def test_text_keeps_its_spelling_through_a_written_config(text, tmp_path):
    (tmp_path / "a.yaml").write_text(settings.to_yaml(load(f"run={text}").model_dump()))
    assert load(tmp_path / "a.yaml").run == text


def test_a_shipped_config_is_found_by_its_name_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert settings.merge(["best"])["model"]["name"] == "hybrid"
    with pytest.raises(UserError, match="For the shipped one, write best"):
        settings.merge(["configs/best.yaml"])
