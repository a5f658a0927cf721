//! Narrowing the doctor to a Service, an address or a port.

use anyhow::{Result, ensure};
use shunt_lab::cases::{check_each, pod_server};
use shunt_lab::commands::{self, expect_in};
use shunt_lab::{Exposure, Family, Lab, Network, Source};

use crate::rules::Rules::Iptables;
use crate::support::{Findings, agents_flags, spawn_agent};

#[test]
fn a_filter_leaves_the_rules_that_meet_its_frontends() -> Result<()> {
    Lab::run(Network::Routed, Source::Manifests, |lab| {
        let node = &lab.nodes[0];
        let server = pod_server(lab, 0, "backend")?;
        let services = ["web", "db", "spared"].map(|name| lab.service(name).backed_by(&[&server]));
        let [web, db, _] = &services;
        lab.apply(&services)?;
        Iptables(
            "iptables-nft",
            "-A FORWARD -p tcp -m conntrack --ctorigdstport 30000 -m limit -j DROP
            -A FORWARD -m conntrack --ctorigdst 10.96.0.11 -m limit -j DROP
            -A FORWARD -p udp -m conntrack --ctorigdstport 31999 -m limit -j DROP",
        )
        .add(&node.host)?;
        let node_port = web.frontend(Exposure::NodePort, Family::V4, node);
        let cluster_ip = db.frontend(Exposure::ClusterIp, Family::V4, node);
        let cases: [(String, &[u64]); 11] = [
            (String::new(), &[1, 2, 3]),
            ("default/web".into(), &[1]),
            ("default/web 80".into(), &[]),
            ("default/db".into(), &[2]),
            ("default/spared".into(), &[]),
            (node_port.to_string(), &[1]),
            (node_port.ip().to_string(), &[1, 3]),
            (cluster_ip.ip().to_string(), &[2]),
            ("80".into(), &[2]),
            ("31999".into(), &[3]),
            (format!("{} 30000", node.host.address.v6), &[]),
        ];
        let check = |flags: &str| {
            check_each(&cases, |(filter, expected)| {
                let findings = Findings::on(&node.host, &format!("{filter} {flags}"))?;
                let numbers = findings.0.iter().map(|it| it["rule"]["number"].as_u64());
                let mut numbers: Vec<_> = numbers.map(Option::unwrap_or_default).collect();
                numbers.sort_unstable();
                ensure!(numbers == *expected, "{findings:?}");
                Ok(())
            })?;
            check_each(["default/wbe", "81", "10.244.1.2"], |filter| {
                let failure = commands::failure(&node.host, &format!("doctor {filter} {flags}"))?;
                expect_in(&failure, "the filter matches no frontend")
            })
        };

        expect_in(
            &commands::failure(&node.host, "doctor default/web")?,
            "name a source",
        )?;
        check(&agents_flags(lab, node)?)?;
        drop(spawn_agent(lab, node, "")?.ready()?);
        check("")
    })
}
