//! The long form of a [`Viability`]: everything that was looked at, in words, with what costs speed
//! or may fail later. This is what `gdrkit doctor` prints.

mod cluster;
mod gpus;
mod hosts;
mod machine;
mod merge;
mod nics;

use serde::{Deserialize, Serialize};

pub use hosts::host_list;
pub use merge::{NodeReport, diagnose_cluster};

use super::{Obstacle, Viability};
use crate::Backend;
use crate::backend::host::{Iommu, PciFacts};

/// How a check came out. Worse is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Verdict {
    /// All is well.
    Pass,
    /// It could not be read here.
    Unknown,
    /// It works, but costs speed or may fail later.
    Warn,
    /// It does not work.
    Fail,
}

/// One thing that was looked at.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// What it was, such as `GPU 0 BAR1` or `mlx5_0 port`.
    pub subject: String,
    /// How it came out.
    pub verdict: Verdict,
    /// What was seen, and what follows from it.
    pub evidence: String,
    /// What to do, or for [`Verdict::Unknown`] how to look.
    pub fix: Option<String>,
}

impl Viability {
    /// Every check, in words: the machine's, each NIC's, then each GPU's.
    #[track_caller]
    pub fn diagnose<B: Backend>(&self, backend: &B) -> Vec<Diagnosis> {
        let mut notes = Notes::default();
        machine::diagnose(self, &mut notes);
        nics::diagnose(self, backend, &mut notes);
        gpus::diagnose(self, &mut notes);
        notes.0
    }
}

#[derive(Default)]
struct Notes(Vec<Diagnosis>);

impl Notes {
    fn add(&mut self, subject: &str, verdict: Verdict, evidence: String, fix: Option<&str>) {
        self.0.push(Diagnosis {
            subject: subject.to_owned(),
            verdict,
            evidence,
            fix: fix.map(str::to_owned),
        });
    }

    fn pass(&mut self, subject: &str, evidence: impl Into<String>) {
        self.add(subject, Verdict::Pass, evidence.into(), None);
    }

    fn unknown(&mut self, subject: &str, evidence: impl Into<String>, how_to_look: &str) {
        self.add(subject, Verdict::Unknown, evidence.into(), Some(how_to_look));
    }

    fn warn(&mut self, subject: &str, evidence: impl Into<String>, fix: &str) {
        self.add(subject, Verdict::Warn, evidence.into(), Some(fix));
    }

    fn fail(&mut self, subject: &str, evidence: impl Into<String>, fix: &str) {
        self.add(subject, Verdict::Fail, evidence.into(), Some(fix));
    }

    fn obstacle(&mut self, subject: &str, verdict: Verdict, obstacle: &Obstacle) {
        self.add(subject, verdict, obstacle.to_string(), Some(&obstacle.fix()));
    }

    /// An idle GPU lowers its link's speed to save power, but never its width.
    fn pcie_link(&mut self, device: &str, pci: &PciFacts, slows_when_idle: bool) {
        let (subject, address) = (format!("{device} PCIe link"), &pci.bus_id);
        let (Some(link), Some(best)) = (pci.link, pci.max_link) else {
            let how = format!("`sudo lspci -vv -s {address}`: compare LnkSta with LnkCap");
            let evidence = format!("the kernel gives no speed or width for {address}");
            return self.unknown(&subject, evidence, &how);
        };
        let evidence = format!("{address} runs at {link}, of {best} at best");
        let slower = link.gt_per_s < best.gt_per_s;
        if link.lanes < best.lanes || (slower && !slows_when_idle) {
            let most = link.gb_per_s();
            let fix = "reseat the card and its riser, and check that the slot has the card's \
                       width and generation";
            let evidence = format!("{evidence}, so it carries under {most:.1} GB/s");
            self.warn(&subject, evidence, fix);
        } else if slower {
            let how = "an idle GPU does that; look again under load, with `nvidia-smi -q`";
            self.unknown(&subject, evidence, how);
        } else {
            self.pass(&subject, format!("{address} runs at {link}"));
        }
    }
}

fn iommu_mode(pci: &PciFacts) -> &'static str {
    match pci.iommu {
        Some(Iommu::Off) => "off",
        Some(Iommu::PassThrough) => "pass-through",
        Some(Iommu::Translated) => "translated",
        None => "unknown",
    }
}

/// A size in the largest binary unit that it fills.
fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).min(4);
    let number = format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32));
    let unit = ["bytes", "KiB", "MiB", "GiB", "TiB"][power];
    format!("{} {unit}", number.trim_end_matches(".0"))
}

/// The names under each distinct value, in the order of first appearance.
fn group<V: PartialEq>(named: impl IntoIterator<Item = (V, String)>) -> Vec<(V, Vec<String>)> {
    let mut groups: Vec<(V, Vec<String>)> = Vec::new();
    for (value, name) in named {
        match groups.iter_mut().find(|(known, _)| *known == value) {
            Some((_, names)) if names.last() == Some(&name) => {}
            Some((_, names)) => names.push(name),
            None => groups.push((value, vec![name])),
        }
    }
    groups
}

/// `4096 on a, b; 1024 on c`, with long lists cut short.
fn list_groups<V: std::fmt::Display>(groups: &[(V, Vec<String>)]) -> String {
    const SHOWN: usize = 8;
    let line = |(value, names): &(V, Vec<String>)| match names.len() {
        ..=SHOWN => format!("{value} on {}", names.join(", ")),
        all => format!("{value} on {} and {} more", names[..SHOWN].join(", "), all - SHOWN),
    };
    groups.iter().map(line).collect::<Vec<_>>().join("; ")
}
