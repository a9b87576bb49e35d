//! Reading whatever holds results: a run file, or the saved output of perftest or nccl-tests.
//!
//! Logs are read as people keep them: with a launcher's prefix on each line, other output mixed in,
//! or several tables in one file. Lines that are no part of a table are skipped. A row that is part
//! of one and cannot be read is never skipped in silence.
//!
//! ```
//! let log = "RDMA_Write BW Test
//!     #bytes  #iterations  BW peak[Gb/sec]  BW average[Gb/sec]  MsgRate[Mpps]
//!     65536   5000         392.10           392.00              0.747681";
//! let run = gdrkit_bench::import::parse(log, "pasted")?;
//! assert_eq!(run.results[0].name, "write-bw");
//! assert_eq!(run.results[0].points[0].gb_per_s.round(), 49.0);
//! # Ok::<(), anyhow::Error>(())
//! ```

mod cells;
mod nccl;
mod perftest;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::run_file::{Measurement, Point, Run, Tool};
use crate::{input, statistics};

/// Reads one file, or standard input for `-`. A file that holds several runs gives a joined one.
pub fn read(path: &Path) -> Result<Run> {
    let label = path.file_name().unwrap_or_default().to_string_lossy();
    parse(&input::read_text(path)?, &label).with_context(|| path.display().to_string())
}

/// Reads files into single runs, in order. Files of one name are labelled with their whole paths.
pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Run>> {
    let mut uses = BTreeMap::new();
    for path in paths {
        *uses.entry(path.file_name()).or_insert(0) += 1;
    }
    let mut runs = Vec::new();
    for path in paths {
        for mut run in read(path)?.split() {
            if uses[&path.file_name()] > 1 && path.ends_with(&run.label) {
                run.label = path.display().to_string();
            }
            runs.push(run);
        }
    }
    Ok(runs)
}

/// Reads a file's text. `label` names the run, and may settle which benchmark a bare table is of.
pub fn parse(text: &str, label: &str) -> Result<Run> {
    ensure!(!text.trim().is_empty(), "the file is empty");
    let is_json = text.trim_start().starts_with('{') || text.contains("\"simulated\":");
    let mut runs = if is_json { parse_json(text, label)? } else { parse_log(text, label)? };
    for run in runs.iter_mut().filter(|run| run.label.is_empty()) {
        run.label = label.to_owned();
    }
    Ok(if runs.len() == 1 { runs.remove(0) } else { Run::join(&runs) })
}

fn parse_json(text: &str, label: &str) -> Result<Vec<Run>> {
    /// A key that only one program's JSON has.
    #[derive(Deserialize)]
    struct Marks {
        test_info: Option<IgnoredAny>,
        out_of_bounds: Option<IgnoredAny>,
    }
    let marks: Marks = serde_json::from_str(text).context("not valid JSON")?;
    Ok(if marks.test_info.is_some() {
        vec![perftest::parse_json(text, label).context("not perftest's JSON")?]
    } else if marks.out_of_bounds.is_some() {
        vec![nccl::parse_json(text, label).context("not nccl-tests' JSON")?]
    } else {
        Run::from_json(text)?.split()
    })
}

fn parse_log(text: &str, label: &str) -> Result<Vec<Run>> {
    let text = cells::plain_text(text);
    // Our tables resemble theirs, and simulated figures must never pass for measured ones.
    ensure!(
        !text.contains(" by gdrkit)"),
        "it holds gdrkit's own printed tables: give the run file that `--json FILE` writes"
    );
    let mut runs = vec![perftest::parse(&text, label)?, nccl::parse(&text, label)?];
    runs.retain(|run| !run.results.is_empty());
    if runs.is_empty() {
        bail!(
            "no results found: expected a gdrkit run file, perftest output with its `#bytes \
             #iterations` heading and rows, or the rows of nccl-tests"
        );
    }
    Ok(runs)
}

/// Gathers the tables of one file. A loop over sizes makes one curve, and a size that was measured
/// again gains samples.
struct Importer {
    run: Run,
    /// For each benchmark and place, its index in the run's results.
    known: BTreeMap<String, usize>,
}

impl Importer {
    fn new(tool: Tool) -> Self {
        Self { run: Run { tool, ..Run::default() }, known: BTreeMap::new() }
    }

    fn add(&mut self, mut table: Measurement) {
        let key = format!("{:?}", (table.identity(), &table.place));
        let index = *self.known.entry(key).or_insert(self.run.results.len());
        match self.run.results.get_mut(index) {
            Some(result) => {
                result.points.append(&mut table.points);
                result.notes.append(&mut table.notes);
                result.error = result.error.take().or(table.error);
            }
            None => self.run.results.push(table),
        }
    }

    fn assume(&mut self, assumption: String) {
        if !self.run.assumptions.contains(&assumption) {
            self.run.assumptions.push(assumption);
        }
    }

    fn finish(mut self) -> Run {
        for result in &mut self.run.results {
            result.notes.dedup();
            result.points.sort_by_key(|point| point.bytes);
            let sizes = result.points.chunk_by(|a, b| a.bytes == b.bytes);
            result.points = sizes.map(merge_repeats).collect();
        }
        self.run
    }
}

/// The repeat with the median time, with all the times as its samples.
fn merge_repeats(repeats: &[Point]) -> Point {
    if let [only] = repeats {
        return only.clone();
    }
    let samples_us: Vec<f64> = repeats.iter().map(|point| point.time_us).collect();
    let median = statistics::quantile(&samples_us, 0.5);
    let middle = repeats.iter().find(|point| point.time_us == median);
    Point {
        samples_us,
        wrong: repeats.iter().filter_map(|point| point.wrong).max(),
        ..middle.unwrap_or(&repeats[0]).clone()
    }
}
