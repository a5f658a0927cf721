//! Output rules that keep one user of the node from the backends, or from the frontends.

use anyhow::Result;
use shunt_lab::cases::check_each;
use shunt_lab::{Family, Network, Proxy, address, within};

use crate::support::{
    Client, Dial, ENFORCEMENT_DELAY, Expected, Frontend, Stage, Tool, USER, nft_family,
};

tests!(rules_for_one_user: plain, accelerated, kube_proxy => check);

fn check(proxy: Proxy) -> Result<()> {
    Stage::run(Network::Routed, proxy, |stage| {
        let node = &stage.node.host;
        let dials = Dial::those(|dial| dial.client.is_node() || dial.client == Client::Pod);
        let _agent = stage.serve(proxy, &dials)?;
        let (pods, services) = (address::cluster_cidr(), address::service_cidr());
        let owner = format!("-m owner --uid-owner {USER}");
        let expect_pods_refused = || {
            stage.expect(&dials, |dial| {
                Expected::Refused.only_if(dial.client == Client::User && dial.backend.is_pod())
            })
        };
        check_each(Tool::IPTABLES, |tool| {
            let to_pods = |f| vec![format!("-d {} {owner} -j REJECT", pods[f])];
            tool.with_rule(node, ("filter", "OUTPUT"), to_pods, expect_pods_refused)
        })?;

        let rules = Family::ALL
            .map(|f| format!("{} daddr {} skuid {USER} reject\n", nft_family(f), pods[f]));
        node.add_nftables_rules(&format!(
            "table inet users {{ chain guard {{ type filter hook output priority 0; {} }}; }}",
            rules.concat()
        ))?;
        expect_pods_refused()?;
        node.run("nft delete table inet users")?;

        // The raw table comes before kube-proxy's translation.
        check_each(Tool::IPTABLES, |tool| {
            let to_services = |f| vec![format!("-d {} {owner} -j DROP", services[f])];
            tool.with_rule(node, ("raw", "OUTPUT"), to_services, || {
                within(
                    ENFORCEMENT_DELAY,
                    "the user's ClusterIPs are blocked",
                    || {
                        stage.expect(&dials, |dial| {
                            Expected::Blocked.only_if(
                                (dial.client, dial.frontend) == (Client::User, Frontend::ClusterIp),
                            )
                        })
                    },
                )
            })
        })
    })
}
