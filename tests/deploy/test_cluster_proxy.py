"""The proxy's ConfigMap in a real HAProxy, with a stand-in for the cluster's DNS."""

import asyncio
import socket
import struct
from contextlib import closing

from tests.deploy.commands import pod_of
from tests.deploy.fleet import front_door, own_loopback, replica_of
from tests.support.served import refused

DOMAIN = "turnbridge-replicas.turnbridge.svc.cluster.local"


class ClusterDns(asyncio.DatagramProtocol):
    def __init__(self):
        self.addresses = {}

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, sender):
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        address, answer = self.addresses.get(".".join(labels)), b""
        if address and query[at + 1 : at + 3] == b"\0\1":  # type A
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 5, 4) + socket.inet_aton(address)
        header = struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)  # found, or no such name
        self._transport.sendto(query[:2] + header + query[12 : at + 5] + answer, sender)


async def test_pods_are_found_by_name_as_they_come_go_and_move(manifests, engine, tmp_path):
    transport, dns = await asyncio.get_running_loop().create_datagram_endpoint(ClusterDns, ("127.0.0.1", 0))
    nameserver = "nameserver test {}:{}".format(*transport.get_extra_info("sockname"))
    pod = pod_of(manifests, "Deployment", "turnbridge-proxy")["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    for name, text in manifests["ConfigMap", volume["configMap"]["name"]]["data"].items():
        (tmp_path / name).write_text(text.replace("parse-resolv-conf", nameserver))
    assert nameserver in (tmp_path / "replicas.cfg").read_text()
    mount = container["volumeMounts"][0]["mountPath"]
    files = [argument.replace(mount, str(tmp_path)) for argument in container["args"][2::2]]
    (domain,) = [each["value"] for each in container["env"] if each["name"] == "REPLICA_DOMAIN"]

    with closing(transport):
        async with front_door(tmp_path, files, REPLICA_DOMAIN=domain.replace("$(NAMESPACE)", "turnbridge")) as fleet:

            async def start(name):
                dns.addresses[f"{name}.{DOMAIN}"] = address = own_loopback()
                await fleet.start(name, engine, host=address, port=8400)

            await start("turnbridge-1")
            rollout = await fleet.api.create()
            first = await fleet.api.turn(rollout, None, "Hello")
            await start("turnbridge-10")
            assert replica_of(await fleet.api.create()) == "turnbridge-10"

            await fleet.stop("turnbridge-1")
            del dns.addresses[f"turnbridge-1.{DOMAIN}"]
            await fleet.until("turnbridge-1", "down")
            for gone in (rollout, "turnbridge-5_00ff"):
                with refused(503, "engine_unavailable"):
                    await fleet.api.tree(gone)

            await start("turnbridge-1")
            await fleet.api.turn(rollout, first, "At a new address")
            assert await fleet.states() == {"turnbridge-1": "ready", "turnbridge-10": "ready"}
