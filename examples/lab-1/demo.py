"""Runs lab 1 live: rbacd, a real Envoy and a small application, all on loopback."""

import contextlib
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

POLICIES = Path(__file__).parent / "policies"
REQUESTS = [("GET", "/"), ("GET", "/admin/x"), ("POST", "/"), ("POST", "/admin")]
DRY_RUN = 'metadata:\n  annotations:\n    istio.io/dry-run: "true"\n'
SHADOW_DENIED = "http.inbound_0.0.0.0_8110.rbac.istio_dry_run_deny_.shadow_denied"


class Application(http.server.BaseHTTPRequestHandler):
    def answer(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello from payments")

    do_GET = do_POST = answer

    def log_message(self, format: str, *args: object) -> None:
        """The demo prints the answers itself."""


def free_port(preferred: int) -> int:
    """The lab's own port, unless something else has it."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def fetch(port: int, method: str, path: str) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode().strip()


@contextlib.contextmanager
def running(command: list[str], log: Path) -> Iterator[None]:
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield
        except Exception:
            print(f"\n{log.name}:\n{log.read_text()}", file=sys.stderr)
            raise
        finally:
            process.terminate()


class Lab:
    def __init__(self, rbacd: str, folder: Path) -> None:
        self.rbacd = rbacd
        self.folder = folder
        self.policies = Path(shutil.copytree(POLICIES, folder / "policies"))
        self.xds, self.api, self.admin, self.proxy = map(free_port, (15010, 15014, 15000, 10087))

    @contextlib.contextmanager
    def started(self, envoy: str) -> Iterator[None]:
        # A loopback address of its own where there are several, since the policies fix the port.
        app_host = "127.0.81.10" if sys.platform == "linux" else "127.0.0.1"
        application = http.server.ThreadingHTTPServer((app_host, 8110), Application)
        threading.Thread(target=application.serve_forever, daemon=True).start()
        xds = f"--xds-addr=127.0.0.1:{self.xds}"
        flags = ["--workload=default/payments", f"--listen=127.0.0.1:{self.proxy}=8110", f"--app-host={app_host}"]
        admin = f"--admin-addr=127.0.0.1:{self.admin}"
        serve = [self.rbacd, "serve", "-f", str(self.policies), xds, f"--http-addr=127.0.0.1:{self.api}"]
        proxy = [self.rbacd, "proxy", xds, admin, *flags, f"--envoy={envoy}", "--", "-l", "warn"]
        with running(serve, self.folder / "rbacd.log"), running(proxy, self.folder / "envoy.log"):
            yield

    def ask(self, *arguments: str) -> None:
        print(f"$ rbacd {' '.join(arguments)}", flush=True)
        subprocess.run([self.rbacd, *arguments, f"--server=http://127.0.0.1:{self.api}"], check=True)

    def write(self, name: str, text: str) -> None:
        draft = self.folder / name
        draft.write_text(text)
        draft.replace(self.policies / name)

    def step(self, title: str, expected: list[int]) -> None:
        print(f"\n== {title}")
        self.ask("wait")
        for (method, path), wanted in zip(REQUESTS, expected, strict=True):
            status, body = fetch(self.proxy, method, path)
            print(f"  {method:5}{path:10}{status} {body}")
            if status != wanted:
                raise RuntimeError(f"{method} {path} should have been answered with {wanted}")


def main(rbacd: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(rbacd, Path(folder))
        with lab.started(os.environ.get("ENVOY") or "envoy"):
            lab.step("deny-admin denies /admin*, and allow-get allows GET", [200, 403, 403, 403])

            (lab.policies / "allow-get.yaml").unlink()
            lab.step("allow-get is deleted, so nothing is denied by default", [200, 403, 200, 403])

            lab.write("allow-get.yaml", (POLICIES / "allow-get.yaml").read_text())
            lab.write("deny-admin.yaml", (POLICIES / "deny-admin.yaml").read_text().replace("metadata:\n", DRY_RUN))
            lab.step("allow-get is back, and deny-admin is a dry run", [200, 200, 403, 403])
            print("  " + fetch(lab.admin, "GET", f"/stats?filter={SHADOW_DENIED}")[1])

            print("\n== What the proxy has acknowledged")
            lab.ask("status")
            print(f"\nThe page is at http://127.0.0.1:{lab.api}/ while this runs.")
            if sys.stdin.isatty() and sys.stdout.isatty():
                print(f"Envoy is at http://127.0.0.1:{lab.proxy}/. Edits in {lab.policies} take effect as you save.")
                with contextlib.suppress(KeyboardInterrupt, EOFError):
                    input("Press Enter to stop. ")


if __name__ == "__main__":
    main(sys.argv[1])
