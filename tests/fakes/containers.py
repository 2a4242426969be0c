"""Real containers for a fake VM: a registry on loopback, a small image, and podman as Docker."""

import hashlib
import io
import json
import re
import socket
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.fakes.sandbox import free_port
from tests.waiting import wait_for

PROGRAMS = ("podman", "runc", "catatonit", "docker-registry", "ldd")
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
# Containers get no network, as the sandbox's is the host's.
DOCKER = """
echo "docker $*" >>/var/log/commands
verb=$1
shift
case $verb in
version) echo 29.1.3 && exit ;;
pull) set -- --tls-verify=false "$@" ;;
run) set -- --network none --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 "$@" ;;
esac
exec podman --root /var/lib/sandbox-containers --runtime runc --storage-driver vfs \
    --cgroup-manager cgroupfs --events-backend file "$verb" "$@"
"""
APT_GET = "#!/usr/bin/bash\n[[ $* != *gcc* ]] || cp /usr/bin/cat /usr/bin/gcc\n"


def use_podman(machine):
    box = machine.sandbox
    box.stub("/usr/bin/docker", DOCKER)
    early = box.path("/sandbox/early").read_text()
    box.write("/sandbox/early", f"{early}\n{_mount_cgroups()}")


@contextmanager
def registry(folder):
    """Gives its address."""
    port = free_port()
    settings = {
        "version": 0.1,
        "log": {"level": "error"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    (folder / "registry.yml").write_text(json.dumps(settings))
    command = ["docker-registry", "serve", folder / "registry.yml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: _listens(port))
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def push(address, name, tag, label):
    """An image with a shell, the system's Python and no compiler, whose $LABEL is `label`."""
    url = f"http://{address}/v2/{name}"

    def upload(kind, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        place = httpx.post(f"{url}/blobs/uploads/").headers["Location"]
        httpx.put(f"{place}&digest={digest}", content=content).raise_for_status()
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": digest, "size": len(content)}

    layer = upload("layer.v1.tar", _file_system())
    config = {
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin", f"LABEL={label}"], "Entrypoint": ["/not-there"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    described = upload("config.v1+json", json.dumps(config).encode())
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": described, "layers": [layer]}
    reply = httpx.put(f"{url}/manifests/{tag}", json=manifest, headers={"Content-Type": MANIFEST})
    return reply.raise_for_status().headers["Docker-Content-Digest"]


def _file_system():
    programs = ["/usr/bin/python3", "/usr/bin/bash", "/usr/bin/cat", "/usr/bin/cp", "/bin/sh"]
    libraries = re.findall(r"\s(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
    library = Path("/usr/lib", Path("/usr/bin/python3").resolve().name)
    modules = [*library.glob("*.py"), *library.glob("encodings/*.py")]
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", dereference=True) as archive:
        for file in {*programs, *libraries, *map(str, modules)}:
            archive.add(file)
        archive.add(library / "lib-dynload", recursive=False)
        member = tarfile.TarInfo("usr/bin/apt-get")
        member.size, member.mode = len(APT_GET), 0o755
        archive.addfile(member, io.BytesIO(APT_GET.encode()))
    return content.getvalue()


def _mount_cgroups():
    """runc needs to see them as the host does."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    commands = ["mount -t sysfs sysfs /sys"]
    for _, place, kind, options, *_ in mounts:
        if place.startswith("/sys/fs/cgroup"):
            options = re.sub(r"^ro\b", "rw", options)
            commands.append(f"mkdir -p {place} && mount -t {kind} -o {options} {kind} {place}")
    return "\n".join(commands)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
