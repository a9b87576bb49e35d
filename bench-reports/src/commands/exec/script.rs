//! Fault scripts: one fault a line, as `KIND key=value...`, with `#` for comments.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use gdrkit_sim::exec::{MAX_FAULTS, Trigger};
use gdrkit_sim::{Cluster, Fault};

use crate::input;

const KINDS: &str = "link-down, link-up, nic-fatal, drop, lose-acks, partition and heal";

/// The faults of the flags and the file.
pub(super) fn read(
    cluster: &Cluster,
    flags: &[String],
    file: Option<&Path>,
) -> Result<Vec<(Fault, Trigger)>> {
    let mut faults = Vec::new();
    for flag in flags {
        faults.push(parse(cluster, flag).with_context(|| format!("--fault {flag:?}"))?);
    }
    if let Some(file) = file {
        for (line, number) in input::read_text(file)?
            .split_terminator('\n')
            .flat_map(|line| line.trim_end().split('\r'))
            .zip(1..)
        {
            let line = line.split('#').next().unwrap_or_default().trim();
            if !line.is_empty() && faults.len() <= MAX_FAULTS {
                let place = || format!("{}, line {number}", file.display());
                faults.push(parse(cluster, line).with_context(place)?);
            }
        }
    }
    ensure!(faults.len() <= MAX_FAULTS, "a run takes at most {MAX_FAULTS} faults");
    Ok(faults)
}

/// The words of a line that have not been used yet.
struct Fields<'a> {
    values: BTreeMap<String, &'a str>,
    cluster: &'a Cluster,
}

impl Fields<'_> {
    fn number<T: std::str::FromStr>(&mut self, key: &str) -> Result<Option<T>> {
        let parse = |text: &str| {
            text.parse().map_err(|_| anyhow!("{key} must be a whole number, not {text:?}"))
        };
        self.values.remove(key).map(parse).transpose()
    }

    fn node(&mut self, key: &str) -> Result<usize> {
        let node = self.number(key)?.with_context(|| format!("it needs {key}=NODE"))?;
        let last = self.cluster.node_count() - 1;
        ensure!(node <= last, "there is no node {node}: they are 0 to {last}");
        Ok(node)
    }

    /// A name or an index; the first NIC if there is none.
    fn nic(&mut self) -> Result<usize> {
        let (topology, text) = (self.cluster.topology(), self.values.remove("nic").unwrap_or("0"));
        match text.parse() {
            Ok(index) if index < topology.nics().len() => Ok(index),
            _ => Ok(topology.find_nic(text)?),
        }
    }

    fn trigger(&mut self) -> Result<Trigger> {
        match (self.values.remove("after"), self.number("post")?) {
            (Some(_), Some(_)) => bail!("it takes after=TIME or post=N, not both"),
            (None, Some(0)) => bail!("posts count from 1"),
            (None, Some(post)) => Ok(Trigger::Post(post)),
            (time, None) => {
                let time = humantime::parse_duration(time.unwrap_or("0s"));
                Ok(Trigger::After(time.context("after must be a time such as 250ms")?))
            }
        }
    }
}

fn parse(cluster: &Cluster, line: &str) -> Result<(Fault, Trigger)> {
    let mut words = line.split([' ', '\t', ',', ';']).filter(|word| !word.is_empty());
    let kind = words.next().unwrap_or_default();
    let mut fields = Fields { values: BTreeMap::new(), cluster };
    for word in words {
        let (key, value) =
            word.split_once('=').with_context(|| format!("expected key=value, not {word:.40}"))?;
        ensure!(fields.values.insert(key.to_lowercase(), value).is_none(), "{key} is given twice");
    }
    let f = &mut fields;
    let fault = match kind.to_lowercase().as_str() {
        "link-down" => Fault::LinkDown { node: f.node("node")?, nic: f.nic()? },
        "link-up" => Fault::LinkUp { node: f.node("node")?, nic: f.nic()? },
        "nic-fatal" => Fault::NicFatal { node: f.node("node")?, nic: f.nic()? },
        "drop" => Fault::DropPackets {
            node: f.node("node")?,
            nic: f.nic()?,
            count: f.number("count")?.unwrap_or(1),
        },
        "lose-acks" => Fault::LoseAcks {
            node: f.node("node")?,
            nic: f.nic()?,
            count: f.number("count")?.unwrap_or(1),
        },
        "partition" => Fault::Partition { a: f.node("node")?, b: f.node("peer")? },
        "heal" => Fault::Heal { a: f.node("node")?, b: f.node("peer")? },
        _ => bail!("there is no fault `{kind:.40}`: they are {KINDS}"),
    };
    let trigger = fields.trigger()?;
    match fields.values.keys().next() {
        Some(key) => bail!("{kind} takes no `{key:.40}`"),
        None => Ok((fault, trigger)),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_script_reads_as_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "\u{feff}# a flap\r\n\r\nLINK-DOWN Node=1\tnic=mlx5_3 after=2s\r\ndrop node=0, count=3, post=7 # soon";
        std::fs::write(&file, text).unwrap();
        let faults = read(&Cluster::preset("h100-ndr"), &[], Some(file.path())).unwrap();
        let down = Fault::LinkDown { node: 1, nic: 3 };
        let drop = Fault::DropPackets { node: 0, nic: 0, count: 3 };
        assert_eq!(
            faults,
            [(down, Trigger::After(Duration::from_secs(2))), (drop, Trigger::Post(7))]
        );
    }

    #[rstest::rstest]
    #[case("melt node=0", "no fault `melt`")]
    #[case("link-down", "needs node=NODE")]
    #[case("link-down node=2", "no node 2")]
    #[case("link-down node=0 nic=8", "mlx5_7")]
    #[case("link-down node=0 count=2", "takes no `count`")]
    #[case("drop node=0 after=1s post=2", "not both")]
    #[case("drop node=0 after=soon", "a time such as")]
    #[case("heal node=0 node=1", "twice")]
    fn a_bad_line_is_explained(#[case] line: &str, #[case] expected: &str) {
        let error = format!("{:#}", parse(&Cluster::preset("h100-ndr"), line).unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
}
