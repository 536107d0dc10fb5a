"""Startup, shutdown and error reporting of the `kneemetry` command."""

import socket
import subprocess
import sys

import pytest

from kneemetry.demo.scenario import find_free_ports
from peers import ServiceProcess, is_port_open, wait_until


def test_cli_import_loads_no_large_library():
    libraries = "{'numpy', 'pydicom', 'sqlalchemy', 'celery', 'fastapi', 'onnxruntime'}"
    script = f"import sys, kneemetry.cli; assert not {libraries} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("role", "port"), [("listener", "dicom_port"), ("web", "http_port")])
def test_serve_exits_with_one_line_if_port_is_in_use(tmp_path, role, port):
    service = ServiceProcess(tmp_path)
    with socket.create_server(("127.0.0.1", getattr(service, port))):
        result = service.run_command("serve", role)
    assert result.returncode == 1
    assert f"127.0.0.1:{getattr(service, port)}: Address already in use." in result.stderr
    assert "Traceback" not in result.stderr


def test_roles_exit_when_supervisor_is_killed(tmp_path):
    service = ServiceProcess(tmp_path)
    with service.run_server("listener", "web") as supervisor:
        assert "Start `kneemetry serve worker sender sweeper`" in service.run_command("doctor").stdout
        supervisor.kill()
        wait_until(lambda: not is_port_open(service.dicom_port) and not is_port_open(service.http_port))


def test_doctor_names_each_invalid_setting(tmp_path):
    (closed_port,) = find_free_ports(1)
    unreachable_address = f"127.0.0.1:{closed_port}"
    service = ServiceProcess(
        tmp_path,
        destination=f"PACS@{unreachable_address}",
        broker_url=f"redis://{unreachable_address}",
        database_url="invalid",
    )
    result = service.run_command("doctor")
    problems = "".join(line for line in result.stdout.splitlines() if line.startswith("problem"))
    assert result.returncode == 1
    assert all(f"KNEEMETRY_{name}" in problems for name in ("DESTINATION", "BROKER_URL", "DATABASE_URL"))
    assert "checksums match" in result.stdout
