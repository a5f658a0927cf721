//! Firewall rules that behave differently under shunt.
//!
//! No rule is judged by its looks. All are [read](read) into [one form](rules), and made-up
//! connections [walk](walk) through them twice: translated where kube-proxy does it, and where shunt
//! does. A finding is a rule at which the two [part](compare).

mod assess;
mod compare;
mod read;
mod report;
mod rules;
mod survey;
pub mod trip;
mod walk;

pub use self::{
    assess::{Assessment, Dependence, assess},
    read::{Poll, has_nftables},
    rules::{Language, Span, is_kube_proxys, proves_kube_proxy},
};
use self::{
    rules::{Firewall, Hook},
    survey::Survey,
    walk::Site,
};
use super::{Effort, Finding, Frontends, Setup, network::Network};
use crate::plan::IpFamily;

#[derive(Default)]
pub struct Examined {
    pub findings: Vec<Finding>,
    /// The languages in which kube-proxy has rules.
    pub kube_proxy: Vec<Language>,
}

pub fn examine(setup: &Setup, frontends: &Frontends, effort: Effort) -> Examined {
    let mut examined = Examined::default();
    let findings = &mut examined.findings;
    // What cannot be seen may be a block.
    let unreadable =
        |detail, what: &str, error| Finding::unreadable(detail, what, &error).stopping_if(true);
    for family in [IpFamily::V4, IpFamily::V6] {
        let (firewall, failures) = read::read(family, effort, &read::Ledger::default());
        examined.kube_proxy.extend(&firewall.kube_proxy);
        for (language, error) in failures {
            let name = language.name();
            findings.push(unreadable(name, &format!("The rules of {name}"), error));
        }
        if firewall.tables.is_empty() || !setup.uses(family) {
            continue;
        }
        findings.extend(of_bridges(&firewall));
        let network = match Network::read(family, &setup.pod_ranges) {
            Ok(network) => network,
            Err(error) => {
                findings.push(unreadable("routes", "The node's routes", error));
                continue;
            }
        };
        let mut survey = Survey::new(&firewall, &network, setup);
        if survey.is_needed()
            && let Err(error) =
                frontends.visit(family, &setup.focus, |frontend| _ = survey.add(frontend))
        {
            findings.push(unreadable("services", "The Services", error));
        }
        let (found, outcome) = survey.finish();
        findings.extend(found);
        let failure = outcome.err();
        findings.extend(failure.map(|error| unreadable("firewall", "Some of the rules", error)));
    }
    examined.kube_proxy.sort();
    examined.kube_proxy.dedup();
    examined
}

pub fn has_kube_proxys_rules() -> bool {
    [IpFamily::V4, IpFamily::V6].into_iter().any(|family| {
        let (firewall, _) = read::read(family, Effort::Frugal, &read::Ledger::default());
        !firewall.kube_proxy.is_empty()
    })
}

/// shunt translates on a bridge's ports, ahead of these too. Any verdict or mark may decide whether
/// a packet comes to a drop.
fn of_bridges(firewall: &Firewall) -> Vec<Finding> {
    let mut findings = Vec::new();
    for table in firewall.tables.iter().filter(|table| table.can_drop()) {
        let Some(base) = table.bases.iter().find(|base| base.hook == Hook::Bridge) else {
            continue;
        };
        for (chain, rules) in &table.chains {
            for rule in rules
                .iter()
                .filter(|it| it.may_read_destination())
                .map(Some)
            {
                let site = Site {
                    table,
                    base,
                    chain,
                    rule,
                };
                findings.push(report::unclear(
                    site,
                    "It meets the requests that cross a bridge",
                ));
            }
        }
    }
    findings
}
