"""What can be learned of a platform on Google Cloud without renting anything."""

from typing import TYPE_CHECKING

from launchers.contract import Finding, Verdict
from launchers.gcp.platform import GcpPlatform

if TYPE_CHECKING:
    from launchers.gcp.api import Api


def findings(api: "Api", platform: GcpPlatform) -> list[Finding]:
    return [
        _machine_type(api, platform),
        _boot_image(api, platform),
        _network(api, platform),
        Finding("quota", Verdict.NOT_CHECKABLE, "Compute Engine's listing leaves out newer GPUs"),
        Finding(
            "stock and the right to create VMs", Verdict.NOT_CHECKABLE, "only renting shows it"
        ),
    ]


def _machine_type(api: "Api", platform: GcpPlatform) -> Finding:
    name, subject = platform.machine_type, "machine type"
    for zone in platform.locations:
        if not (shape := api.find(api.machine_types.get, zone=zone, machine_type=name)):
            return Finding(subject, Verdict.FAILED, f"{zone} has no {name}")
        own = sum(each.guest_accelerator_count for each in shape.accelerators)
        if own != platform.gpus and not platform.accelerator:
            fix = "set `gpus`" if own else "set `accelerator`"
            return Finding(subject, Verdict.FAILED, f"{name} has {own} GPUs; {fix}")
    return Finding(subject, Verdict.OK, f"{name} is sold in {', '.join(platform.locations)}")


def _network(api: "Api", platform: GcpPlatform) -> Finding:
    if api.find(api.networks.get, network=platform.network):
        return Finding("network", Verdict.OK, platform.network)
    return Finding("network", Verdict.FAILED, f"there is no {platform.network}; set `network`")


def _boot_image(api: "Api", platform: GcpPlatform) -> Finding:
    _, project, _, _, *family, name = platform.boot_image.split("/")
    if family:
        image = api.find(api.images.get_from_family, project=project, family=name)
    else:
        image = api.find(api.images.get, project=project, image=name)
    if not image:
        return Finding("boot image", Verdict.FAILED, f"{project} has no {name}; set `boot_image`")
    if image.disk_size_gb > platform.disk_gb:
        return Finding(
            "boot image", Verdict.FAILED, f"it needs a `disk_gb` of {image.disk_size_gb}"
        )
    return Finding("boot image", Verdict.OK, image.name)
