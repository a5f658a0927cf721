//! Services between two nodes that encrypt all TCP and UDP between them, with real ESP.

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use shunt_lab::cases::expect_backend;
use shunt_lab::matrix::{Backend, Matrix};
use shunt_lab::{Family, Lab, Network, Node, Protocol, Proxy, Source};

#[test]
fn tunnels_carry_every_service_packet() -> Result<()> {
    Lab::run(Network::Routed, Source::Manifests, |lab| {
        let (matrix, [node, peer]) = (Matrix::new(lab)?, &lab.nodes);
        for family in Family::ALL {
            encrypt(node, peer, family)?;
            encrypt(peer, node, family)?;
        }
        // On the router's side of the link, where nothing is decrypted.
        let wire = format!(
            "table netdev wire {{ chain count {{ \
             type filter hook ingress devices = {{ {}, {} }} priority 0; \
             meta l4proto {{ tcp, udp }} th dport 8080 counter; \
             meta l4proto {{ tcp, udp }} th sport 8080 counter; }}; }}",
            node.router_port(),
            peer.router_port()
        );
        lab.router.run_with_input("nft -f -", &wire)?;

        for proxy in [Proxy::Shunt, Proxy::Accelerated] {
            let agent = lab.start_proxy(node, proxy)?;
            let remote = matrix
                .cases()
                .filter(|case| matches!(case.backend, Backend::RemotePod | Backend::RemoteHost));
            for case in remote {
                let target = matrix.target(case.backend);
                let exchange = || {
                    let flow = matrix.clients.open(case.dial, &target.service)?;
                    // Past the packets after which a flow could be short-cut, and then past the MTU.
                    (0..3).try_for_each(|_| expect_backend(&flow, &target.server))?;
                    if case.dial.protocol == Protocol::Tcp {
                        flow.echo(&matrix.payload[..20_000])
                    } else {
                        Ok(())
                    }
                };
                exchange()
                    .with_context(|| format!("{proxy:?}: {case:?}"))
                    .inspect_err(|_| agent.print_counters())?;
            }
        }
        let counts = lab.router.run("nft list table netdev wire")?;
        ensure!(
            counts.matches("packets 0 ").count() == 2,
            "packets crossed in clear:\n{counts}"
        );

        // The count would have shown a leak.
        for host in [&node.host, &peer.host] {
            host.run("ip xfrm policy flush")?;
        }
        let target = &matrix.target(Backend::RemoteHost).server;
        shunt_lab::ask(
            &node.host,
            Protocol::Udp,
            (peer.host.address.v4, target.port).into(),
        )?;
        let counts = lab.router.run("nft list table netdev wire")?;
        ensure!(
            !counts.contains("packets 0 "),
            "the count misses packets:\n{counts}"
        );
        Ok(())
    })
}

/// One direction, for a node and its pods toward another and its pods.
fn encrypt(from: &Node, to: &Node, family: Family) -> Result<()> {
    let ends = format!(
        "src {} dst {} proto esp",
        from.host.address[family], to.host.address[family]
    );
    let key = "5a".repeat(20);
    for host in [&from.host, &to.host] {
        host.run(&format!(
            "ip xfrm state add {ends} spi 256 mode tunnel aead rfc4106(gcm(aes)) 0x{key} 128"
        ))?;
    }
    let ranges = |node: &Node| {
        [
            IpNet::from(node.host.address[family]),
            node.pod_cidr[family],
        ]
    };
    for (host, directions) in [(&from.host, &["out"][..]), (&to.host, &["in", "fwd"])] {
        let mut policies = Vec::new();
        for (source, destination) in ranges(from)
            .into_iter()
            .flat_map(|source| ranges(to).map(|to| (source, to)))
        {
            // Neighbour discovery stays in clear.
            for (protocol, direction) in ["tcp", "udp"]
                .into_iter()
                .flat_map(|p| directions.iter().map(move |d| (p, d)))
            {
                policies.push(format!("xfrm policy add src {source} dst {destination} proto {protocol} dir {direction} tmpl {ends} mode tunnel\n"));
            }
        }
        host.run_with_input("ip -batch -", &policies.concat())?;
    }
    Ok(())
}
