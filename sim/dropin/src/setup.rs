//! The run that this process belongs to, and the node whose NICs it sees.

use std::sync::LazyLock;
use std::{env, fs};

use gdrkit_sim::Cluster;
use gdrkit_sim::exec::{NODE_VARIABLE, SETTINGS_VARIABLE, Settings};
use gdrkit_sim::nic::Machine;

use crate::report;

pub struct Setup {
    pub settings: Settings,
    pub machine: Machine,
    pub node: usize,
}

static SETUP: LazyLock<Option<Setup>> = LazyLock::new(|| {
    let settings = read_settings()
        .inspect_err(|why| eprintln!("gdrkit exec: no simulated NICs: {why}"))
        .ok()?;
    let explain = |why: &String| report::broken(&settings, why);
    let (machine, node) = locate(&settings).inspect_err(explain).ok()?;
    Some(Setup { settings, machine, node })
});

fn read_settings() -> Result<Settings, String> {
    let path =
        env::var(SETTINGS_VARIABLE).map_err(|_| format!("{SETTINGS_VARIABLE} is not set"))?;
    let text = fs::read(path)
        .map_err(|error| format!("the run has ended, or is another user's: {error}"))?;
    serde_json::from_slice(&text).map_err(|error| error.to_string())
}

fn locate(settings: &Settings) -> Result<(Machine, usize), String> {
    let cluster = Cluster::parse("cluster", &settings.cluster)
        .and_then(|cluster| cluster.with_layout(Some(settings.nodes), None))
        .map_err(|error| error.to_string())?;
    let text = env::var_os(NODE_VARIABLE).unwrap_or("0".into());
    let node = text.to_str().and_then(|text| text.trim().parse().ok());
    let node = node.filter(|&node| node < settings.nodes).ok_or_else(|| {
        let last = settings.nodes - 1;
        format!(
            "{NODE_VARIABLE} is {text:?}, but the nodes are 0 to {last}; --nodes sets their number"
        )
    })?;
    Ok((Machine::new(&cluster, &[]), node))
}

impl Setup {
    /// It is absent if something is wrong, which has then been reported.
    pub fn get() -> Option<&'static Self> {
        SETUP.as_ref()
    }

    /// The number of a device's port that is this NIC of the topology.
    pub fn port_of(&self, device: usize, nic: usize) -> Option<u8> {
        let index = self.machine.ports_of(device).position(|own| own == nic)?;
        Some(index as u8 + 1)
    }
}
