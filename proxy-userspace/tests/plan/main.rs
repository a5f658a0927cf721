//! Kubernetes YAML in, a text dump of the plans out. Each file in `testdata` shows one behaviour.

mod dump;
mod histories;

use shunt::source::manifests;

/// The node that every fixture is planned for.
const NODE: &str = "node-a";

#[test]
fn each_fixture_gives_its_recorded_plan() {
    insta::glob!("testdata/*.{yaml,json}", |path| {
        let loaded = manifests::load(path, NODE).unwrap();
        let folder = format!("{}/", path.parent().unwrap().display());
        let text = dump::dump(loaded, NODE).unwrap().replace(&folder, "");
        insta::with_settings!({ omit_expression => true, prepend_module_to_snapshot => false }, {
            insta::assert_snapshot!("plan", text);
        });
    });
}
