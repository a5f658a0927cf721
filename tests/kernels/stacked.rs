//! A bond with two VLANs on it, one of which appears while shunt runs.

use anyhow::{Context, Result, ensure};
use shunt_lab::cases::{expect_backend, pod_server};
use shunt_lab::link;
use shunt_lab::{
    Exposure, Family, Flow, Host, Lab, Network, Protocol, Proxy, Server, Source, eventually,
};

#[test]
fn node_ports_on_vlans_over_a_bond_are_translated_once_and_survive_failover() -> Result<()> {
    Lab::run(Network::Routed, Source::Manifests, |lab| {
        let (node, client) = (&lab.nodes[0].host, &lab.outside);
        for member in ["first", "second"] {
            link::join((node, member), "", (client, member), link::ETHERNET_MTU)?;
        }
        for host in [node, client] {
            let bond = "link add bond up type bond mode active-backup
                link set first down master bond
                link set second down master bond
                link set first up
                link set second up\n";
            host.run_with_input("ip -batch -", bond)?;
        }
        add_vlan(node, client, 10)?;
        let server = pod_server(lab, 0, "backend")?;
        let service = lab.service("web").backed_by(&[&server]);
        lab.apply([&service])?;
        let bystander = Server::start(node, 9000)?;
        let agent = lab.start_proxy(&lab.nodes[0], Proxy::Accelerated)?;
        add_vlan(node, client, 20)?;

        let port = service
            .frontend(Exposure::NodePort, Family::V4, &lab.nodes[0])
            .port();
        let mut flows = Vec::new();
        for (vlan, protocol) in [10, 20]
            .into_iter()
            .flat_map(|vlan| Protocol::ALL.map(|p| (vlan, p)))
        {
            flows.push(eventually(
                &format!("VLAN {vlan} has the NodePort"),
                || {
                    let flow = Flow::open(client, protocol, ([10, 50, vlan, 1], port).into())?;
                    expect_backend(&flow, &server).map(|()| flow)
                },
            )?);
        }
        for host in [node, client] {
            host.run("ip link set bond type bond active_slave second")?;
            host.run("ip link set first down")?;
        }
        for flow in &flows {
            expect_backend(flow, &server).context("after the failover")?;
        }
        // A second translation would take the first one's result for a clash.
        let shifted = agent.metrics()?.get("shunt_flows_shifted_total")?;
        ensure!(shifted == 0, "{shifted} flows were shifted");

        client.run(&format!("ip route add {} via 10.50.20.1", node.address.v4))?;
        node.sysctl("ipv4/conf/vlan20/rp_filter", link::LOOSE)?;
        let answer = shunt_lab::ask(
            client,
            Protocol::Udp,
            (node.address.v4, bystander.port).into(),
        )?;
        ensure!(
            answer.source.ip().to_string() == "10.50.20.2",
            "other traffic came from {}",
            answer.source
        );
        Ok(())
    })
}

fn add_vlan(node: &Host, client: &Host, id: u8) -> Result<()> {
    for (host, number) in [(node, 1), (client, 2)] {
        host.run(&format!(
            "ip link add vlan{id} up link bond type vlan id {id}"
        ))?;
        host.run(&format!("ip addr add 10.50.{id}.{number}/24 dev vlan{id}"))?;
    }
    Ok(())
}
