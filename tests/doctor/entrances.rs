//! Rules are tried before any Service exists, by whichever way the clients come in.

use anyhow::{Result, ensure};
use shunt_lab::cases::check_each;
use shunt_lab::{Lab, Network, Source};

use crate::rules::Rules::{Iptables, Nft};
use crate::support::{DROPS, Findings, succeed};

#[test]
fn drops_are_found_at_every_entrance() -> Result<()> {
    Lab::run(Network::Routed, Source::Manifests, |lab| {
        let (node, host) = (&lab.nodes[0], &lab.nodes[0].host);
        let examine = || Findings::ahead_of_agent(lab, node, "");
        let expect = |words: &[&str]| Ok(examine()?.expect_only(DROPS, words)?["id"].clone());

        let add_device = "ip link add eth1 up type veth peer name far; ip link set far up";
        let by_index = [
            "iif != eth1 ip daddr 10.244.0.0/16 drop",
            "iif . ip daddr vmap { eth0 . 10.244.2.254 : drop, eth1 . 10.0.0.1 : accept }",
        ];
        check_each(by_index, |rule| {
            let id = || {
                succeed(host, add_device)?;
                host.add_nftables_rules(&format!(
                    "table ip guard {{ chain early {{ type filter hook prerouting priority raw; {rule}; }}; }}"
                ))?;
                let id = expect(&["on eth0"]);
                succeed(host, "nft delete table ip guard; ip link delete eth1").and(id)
            };
            ensure!(id()? == id()?, "the id changes with the device's index");
            Ok(())
        })?;

        let guard = Iptables(
            "iptables-nft",
            "-t raw -A PREROUTING -i eth1 ! -s 192.168.60.0/24 -d 10.244.0.0/16 -j DROP",
        );
        let uplinks = [
            "; ip route add default via 192.168.60.1 metric 200",
            " noprefixroute; ip route add default via 192.168.60.1 dev eth1 onlink table 1000",
            "; ip route add default table 7 nexthop via 192.168.50.1 nexthop via 192.168.60.1",
        ];
        let add_address = "ip address add 192.168.60.11/24 dev eth1";
        check_each(uplinks, |rest| {
            succeed(host, &format!("{add_device}; {add_address}{rest}"))?;
            let found = guard.during(host, || expect(&["from 198.51.100.7 on eth1"]));
            host.run("ip link delete eth1").and(found).map(drop)
        })?;
        // Without a default route, only its own subnet comes by there.
        succeed(host, &format!("{add_device}; {add_address}"))?;
        guard.during(host, || examine()?.expect_none())?;

        succeed(
            host,
            "ip address flush dev eth1; ip link add br0 up type bridge; ip link set eth1 master br0
            ip address add 192.168.60.11/24 dev br0; ip route replace default via 192.168.60.1",
        )?;
        let on_the_port = Nft(
            "netdev",
            "chain in {
                type filter hook ingress device eth1 priority 0
                iifname eth1 ip daddr 10.244.0.0/16 drop
            }",
        );
        on_the_port.add(host)?;
        expect(&[r#""family":"netdev""#, "on br0"])?;
        host.run("ip link set eth1 nomaster")?;
        examine()?.expect_none()
    })
}
