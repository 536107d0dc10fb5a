"""Loading and validation of the settings."""

import re
from pathlib import Path

import pytest

from kneemetry.config.addresses import Address
from kneemetry.config.settings import Settings, SettingsError, load_settings
from kneemetry.demo.scenario import build_demo_settings

EXAMPLE = Path(__file__).parents[2] / "kneemetry.example.toml"


def test_environment_overrides_settings_file(monkeypatch):
    Path("kneemetry.toml").write_text('ae_title = "FILE"\ndicom_port = 104\nallowed_senders = ["A@pacs"]')
    monkeypatch.setenv("KNEEMETRY_AE_TITLE", "ENV")
    monkeypatch.setenv("KNEEMETRY_DESTINATION", "MY PACS@[::1]:4242")
    monkeypatch.setenv("KNEEMETRY_API_TOKEN", "")
    settings = load_settings()
    assert (settings.ae_title, settings.dicom_port, settings.api_token) == ("ENV", 104, None)
    assert settings.allowed_senders[0].host == "pacs"
    assert settings.destination == Address(ae_title="MY PACS", host="::1", port=4242)


def test_non_loopback_bind_requires_allow_list(monkeypatch):
    assert load_settings().bind.is_loopback
    monkeypatch.setenv("KNEEMETRY_BIND", "0.0.0.0")
    with pytest.raises(SettingsError, match="needs KNEEMETRY_ALLOWED_SENDERS"):
        load_settings()
    monkeypatch.setenv("KNEEMETRY_ALLOWED_SENDERS", "A@192.0.2.1, B@pacs.example,")
    assert [sender.ae_title for sender in load_settings().allowed_senders] == ["A", "B"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('destination = "pacs:104"', "destination: write it as AET@host:port"),
        ('destination = "A@pacs:70000"', "destination"),
        ('allowed_senders = "pacs"', "allowed_senders: write it as AET@host"),
        ('ae_title = "SEVENTEEN-LETTERS"', "ae_title"),
        ('device = "gpu"', "device"),
        ('destinaton = "A@pacs:104"', "destinaton"),
        ('destinations.a = { address = "A@pacs:104", analyses = ["legs"] }', "'legs' is not one of"),
        ('destinations.a = { address = "A@pacs:104", outputs = [] }', "destinations: a: outputs"),
        ('destinations.a = { address = "A@pacs:104", comitment = true }', "comitment"),
        ('destination = "A@pacs:104"\ndestinations.default.address = "B@pacs:104"', "set only one"),
        ('dicom_tls_trusted = "ca.pem"', "needs KNEEMETRY_DICOM_TLS_CERTIFICATE"),
        ('https_key = "key.pem"', "needs KNEEMETRY_HTTPS_CERTIFICATE"),
        ("keep_images_days = 0", "keep_images_days"),
        ("not toml", "Cannot read kneemetry.toml"),
    ],
)
def test_error_names_invalid_setting(line, message):
    Path("kneemetry.toml").write_text(line)
    with pytest.raises(SettingsError, match=message):
        load_settings()


@pytest.mark.parametrize("value", ["default", "PACS@127.0.0.1:104"])
def test_fetch_from_accepts_name_or_address(monkeypatch, value):
    monkeypatch.setenv("KNEEMETRY_DESTINATION", "PACS@127.0.0.1:104")
    monkeypatch.setenv("KNEEMETRY_FETCH_FROM", value)
    settings = load_settings()
    assert settings.get_fetch_source(settings.all_destinations).address == settings.destination


def test_configured_settings_file_must_exist(monkeypatch):
    monkeypatch.setenv("KNEEMETRY_CONFIG", "missing.toml")
    with pytest.raises(SettingsError, match="not a file"):
        load_settings()


def test_example_file_has_valid_value_for_every_setting():
    lines = re.findall(r"^# (\w+ = .*)$", EXAMPLE.read_text(), re.MULTILINE)
    Path("kneemetry.toml").write_text("\n".join(lines))
    assert load_settings().model_fields_set == set(Settings.model_fields)


def test_demo_ignores_configured_database_broker_and_destination(tmp_path):
    Path("kneemetry.toml").write_text('database_url = "x"\nbroker_url = "y"\ndestination = "REAL@pacs:104"')
    mock_address = Address(ae_title="DEMO", host="127.0.0.1", port=1)
    settings = build_demo_settings(tmp_path, mock_address)
    assert (settings.database_url, settings.broker_url, settings.destination) == (None, None, mock_address)


def test_normal_ranges_from_environment_are_case_insensitive(monkeypatch):
    monkeypatch.setenv("KNEEMETRY_NORMAL_RANGES", '{"mmpta": {"low": 84, "high": 91, "source": "Local"}}')
    assert {key: str(limits) for key, (limits,) in load_settings().normal_ranges.items()} == {"mMPTA": "84 to 91"}


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ('{"XYZ": {"low": 1, "source": "Local"}}', "'XYZ' is not one of SA, TFA"),
        ('{"SA": {"low": 2, "high": 1, "source": "Local"}}', "SA: low is above high"),
        ('{"SA": {"high": 145}}', "SA: source: Field required"),
        ('{"SA": {"max": 145, "source": "Local"}}', "SA: max: Extra"),
        ("SA=145", "normal_ranges"),
    ],
)
def test_error_names_invalid_normal_range(monkeypatch, ranges, message):
    monkeypatch.setenv("KNEEMETRY_NORMAL_RANGES", ranges)
    with pytest.raises(SettingsError, match=message):
        load_settings()
