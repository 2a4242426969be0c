"""What can be learned of a platform on AWS without renting anything."""

from dataclasses import replace

from launchers.aws import order, region
from launchers.aws.api import Api
from launchers.aws.platform import AwsPlatform
from launchers.contract import Finding, Verdict
from launchers.errors import LaunchError, Unreachable
from launchers.retries import Rejected

QUOTAS = {  # each counts vCPUs, in one region
    ("p", "on-demand"): ("Running On-Demand P instances", "L-417A185B"),
    ("p", "spot"): ("All P Spot Instance Requests", "L-7212CCBC"),
    ("g", "on-demand"): ("Running On-Demand G and VT instances", "L-DB2E81BA"),
    ("g", "spot"): ("All G and VT Spot Instance Requests", "L-3819A6DF"),
}


def quota_of(platform: AwsPlatform) -> tuple[str, str]:
    """Its name and its code."""
    unknown = (f"vCPUs for {platform.provisioning} {platform.instance_type}", "")
    return QUOTAS.get((platform.instance_type[0], platform.provisioning), unknown)


def findings(api: Api, platform: AwsPlatform) -> list[Finding]:
    def look(where: str) -> list[Finding]:
        found = _launch(api, platform, where), _quota(api, platform, where)
        return [replace(each, subject=f"{each.subject} in {where}") for each in found]

    stock = Finding("stock", Verdict.NOT_CHECKABLE, "only renting shows it")
    return [*api.across(platform.locations, look), stock]


def _launch(api: Api, platform: AwsPlatform, where: str) -> Finding:
    try:
        placement = region.survey(api, platform, where)
        request = order.machine(platform, placement) | {"SubnetId": placement.subnets[0]}
        api.ec2(where, "run_instances", DryRun=True, **request)
    except Unreachable as error:
        return Finding("launch", Verdict.NOT_CHECKABLE, str(error))
    except LaunchError as error:
        if isinstance(error, Rejected) and error.code == "DryRunOperation":
            return Finding("launch", Verdict.OK, f"a dry run of {platform.instance_type} passed")
        return Finding("launch", Verdict.FAILED, str(error))
    return Finding("launch", Verdict.NOT_CHECKABLE, "AWS did not answer the dry run as one")


def _quota(api: Api, platform: AwsPlatform, where: str) -> Finding:
    name, code = quota_of(platform)
    if not code:
        return Finding("quota", Verdict.NOT_CHECKABLE, "its code is not known")
    try:
        quota = api.call(
            "service-quotas", where, "get_service_quota", ServiceCode="ec2", QuotaCode=code
        )
        types = api.ec2(where, "describe_instance_types", InstanceTypes=[platform.instance_type])
    except LaunchError as error:
        return Finding("quota", Verdict.NOT_CHECKABLE, str(error))
    limit, each = quota["Quota"]["Value"], types["InstanceTypes"][0]["VCpuInfo"]["DefaultVCpus"]
    detail = f'"{name}" ({code}) allows {limit:g} vCPUs, and each machine takes {each}'
    return Finding("quota", Verdict.OK if limit >= each else Verdict.FAILED, detail)
