"""Where in a region a platform's machines can go, and what they boot from."""

from dataclasses import dataclass

from launchers.aws.api import REGIONS_VARIABLE, Api, chosen_regions, filters
from launchers.aws.platform import AwsPlatform
from launchers.errors import NoCapacity, Refused
from launchers.retries import Rejected


@dataclass(frozen=True)
class Placement:
    image: str
    root_device: str
    vpc: str
    subnets: list[str]  # in the zones that sell the instance type


def survey(api: Api, platform: AwsPlatform, region: str) -> Placement:
    if chosen_regions() and region not in chosen_regions():
        raise Refused(f"{region} is not in {REGIONS_VARIABLE}, so `cleanup` would not look there.")
    vpc, subnets = _subnets(api, platform, region)
    image, fix = platform.boot_image, "Set the platform's boot_image to an ami-… of that region."
    try:
        if image.startswith("/"):
            image = api.call("ssm", region, "get_parameter", Name=image)["Parameter"]["Value"]
        found = api.ec2(region, "describe_images", ImageIds=[image])["Images"]
    except Rejected as error:
        raise Refused(f"{image} could not be looked up in {region}. {error} {fix}") from error
    if not found:
        raise Refused(f"{region} has no image {image}. {fix}")
    root = found[0]["RootDeviceName"]
    disks = [each for each in found[0]["BlockDeviceMappings"] if each["DeviceName"] == root]
    if (size := max((each["Ebs"]["VolumeSize"] for each in disks), default=0)) > platform.disk_gb:
        raise Refused(f"The image {image} needs a disk_gb of {size} or more.")
    return Placement(image, root, vpc, subnets)


def _subnets(api: Api, platform: AwsPlatform, region: str) -> tuple[str, list[str]]:
    offerings = api.listed(
        region,
        "describe_instance_type_offerings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=filters({"instance-type": platform.instance_type}),
    )
    zones = {each["Location"] for each in offerings}
    wanted = {"subnet-id": platform.subnets} if platform.subnets else {"default-for-az": ["true"]}
    subnets = list(api.listed(region, "describe_subnets", "Subnets", Filters=filters(wanted)))
    if len(vpcs := {each["VpcId"] for each in subnets}) != 1:
        raise Refused(
            f"The platform's `subnets` must name public subnets of one VPC in {region}"
            + ("." if platform.subnets else ", which has no default VPC.")
        )
    subnets.sort(key=lambda each: each["AvailabilityZone"])
    if not (usable := [each["SubnetId"] for each in subnets if each["AvailabilityZone"] in zones]):
        raise NoCapacity(f"AWS sells {platform.instance_type} in no usable zone of {region}.")
    return vpcs.pop(), usable
