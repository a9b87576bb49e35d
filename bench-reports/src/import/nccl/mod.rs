//! The output of nccl-tests: `all_reduce_perf` and its kin, in the layouts since 2019, and as JSON.

mod identify;
mod row;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use self::identify::{Named, Placement};
use self::row::{Layout, Row};
use super::Importer;
use super::cells;
use crate::run_file::{Measurement, Run, Tool};

pub fn parse(text: &str, label: &str) -> Result<Run> {
    let mut reader = Reader::new(label);
    for (number, line) in cells::numbered_lines(text) {
        reader.read(line, number)?;
    }
    Ok(reader.finish())
}

/// Reads the file of `-J`, as the table that it stands for.
pub fn parse_json(text: &str, label: &str) -> Result<Run> {
    #[derive(Deserialize)]
    struct File {
        #[serde(default)]
        args: Vec<String>,
        #[serde(default)]
        config: Value,
        results: Vec<Value>,
        out_of_bounds: Value,
    }
    let cell = |value: &Value| match value {
        Value::Null => "N/A".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let file: File = serde_json::from_str(text)?;
    let mut reader = Reader::new(label);
    reader.test.named.by_itself = file.args.first().and_then(|path| identify::program(path));
    for device in file.config["devices"].as_array().into_iter().flatten() {
        let [rank, host, gpu] = ["rank", "hostname", "device"].map(|key| cell(&device[key]));
        reader.test.placement.add(&rank, &host, &gpu);
    }
    for (number, result) in (1..).zip(&file.results) {
        let head = ["size", "count", "type", "redop", "root"].map(|key| cell(&result[key]));
        let halves = ["out_of_place", "in_place"]
            .map(|half| ["time", "alg_bw", "bus_bw", "nwrong"].map(|key| cell(&result[half][key])));
        let row: Vec<&str> = head.iter().chain(halves.as_flattened()).map(|c| c.trim()).collect();
        let row =
            Row::parse(&row, &Layout::default()).with_context(|| format!("result {number}"))?;
        reader.test.rows.extend(row);
    }
    reader.test.iterations = file.config["iterations"].as_u64();
    reader.test.failed_checks = file.out_of_bounds["count"].as_u64();
    let run = reader.finish();
    ensure!(!run.results.is_empty(), "it has no results");
    Ok(run)
}

struct Reader<'a> {
    importer: Importer,
    label: &'a str,
    test: Test,
}

/// What one start of one program printed.
#[derive(Default)]
struct Test {
    named: Named,
    placement: Placement,
    iterations: Option<u64>,
    layout: Layout,
    rows: Vec<Row>,
    /// The start of a row, with its line. A row is printed in pieces, and NCCL logs between them.
    pending: Option<(usize, Vec<String>)>,
    failed_checks: Option<u64>,
    failure: Option<String>,
}

impl<'a> Reader<'a> {
    fn new(label: &'a str) -> Self {
        Self { importer: Importer::new(Tool::NcclTests), label, test: Test::default() }
    }

    fn read(&mut self, line: &str, number: usize) -> Result<()> {
        let (line, logged) = split_off_nccl_log(line);
        let row = cells::split(line);
        if let Some(start) = Row::start(&row) {
            if let Some((cut_at, _)) = self.test.pending {
                anyhow::bail!("line {cut_at}: the row has fewer columns than its heading");
            }
            ensure!(
                start == 0 || row[start - 1].parse::<u64>().is_err() || self.test.layout.prefix > 0,
                "line {number}: expected size and count, without thousands separators, before the type"
            );
            self.continue_row(number, &row[start..])?;
        } else if let Some(rest) = self.rest_of_row(&row) {
            self.continue_row(number, rest)?;
        } else {
            self.read_remark(&row, line);
        }
        if let Some(logged) = logged {
            self.test.placement.read_log_line(&cells::split(logged));
        }
        Ok(())
    }

    fn rest_of_row<'c>(&self, row: &'c [&'c str]) -> Option<&'c [&'c str]> {
        self.test.pending.as_ref()?;
        let rest = row.get(self.test.layout.prefix..)?;
        (rest.len() >= 3 && rest[..3].iter().all(|cell| cell.parse::<f64>().is_ok()))
            .then_some(rest)
    }

    fn continue_row(&mut self, number: usize, more: &[&str]) -> Result<()> {
        let (number, mut row) = self.test.pending.take().unwrap_or((number, Vec::new()));
        row.extend(more.iter().map(|&cell| cell.to_owned()));
        let cells: Vec<&str> = row.iter().map(String::as_str).collect();
        match Row::parse(&cells, &self.test.layout).with_context(|| format!("line {number}"))? {
            Some(whole) => self.test.rows.push(whole),
            None => self.test.pending = Some((number, row)),
        }
        Ok(())
    }

    /// Reads a line that is no row: a heading, a footer, or a line about the test.
    fn read_remark(&mut self, row: &[&str], line: &str) {
        let program = row.iter().find_map(|cell| identify::program(cell));
        if cells::position(row, "concluded:").is_some() {
            self.test.named.by_itself = program.or(self.test.named.by_itself);
            return self.end_test();
        }
        let layout = Layout::from_heading(row);
        let is_options = cells::position(row, "nThread").is_some();
        let is_rank = ["Rank", "Pid", "device"].iter().all(|w| cells::position(row, w).is_some());
        let opens_test = program.is_some() || layout.is_some() || is_options || is_rank;
        if opens_test && (!self.test.rows.is_empty() || self.test.pending.is_some()) {
            self.end_test();
        }
        let (test, run) = (&mut self.test, &mut self.importer.run);
        match cells::position(row, "starting:") {
            Some(_) => test.named.by_itself = program,
            None => test.named.by_command = program.or(test.named.by_command),
        }
        if let Some(layout) = layout {
            test.layout = layout;
        } else if is_options {
            // The first `iters:` is that of the warm-up.
            let mut counts = row.windows(2).filter(|pair| pair[0] == "iters:");
            test.iterations = counts.nth(1).and_then(|pair| pair[1].parse().ok());
        } else if is_rank {
            let after = |word| cells::after(row, word).unwrap_or_default();
            test.placement.add(after("Rank"), after("on"), after("device"));
            if let Some((_, model)) = line.rsplit_once("] ") {
                run.machine.insert("gpu".to_owned(), model.trim().to_owned());
            }
        } else if cells::after(row, "bounds").is_some_and(|w| w.eq_ignore_ascii_case("values")) {
            let count = row.iter().rev().find_map(|cell| cell.parse().ok());
            test.failed_checks = count;
        } else if let Some(at) = ["Test NCCL failure", "Test CUDA failure", "Test timeout"]
            .iter()
            .find_map(|mark| line.find(mark))
        {
            test.failure.get_or_insert(line[at..].trim().to_owned());
        } else if let (Some(_), Some(version)) =
            (cells::position(row, "nccl-tests"), cells::after(row, "version"))
        {
            run.versions.insert("nccl-tests".to_owned(), version.to_owned());
            let library = row.iter().find_map(|cell| cell.strip_prefix("nccl-library="));
            run.versions.extend(library.map(|code| ("nccl".to_owned(), code.to_owned())));
        }
    }

    fn end_test(&mut self) {
        let test = std::mem::take(&mut self.test);
        let cut =
            (test.pending.as_ref()).map(|(line, _)| format!("the row in line {line} is cut short"));
        let stopped = test.failure.clone().or(cut);
        self.importer.run.partial |= stopped.is_some();
        let failed = test.failed_checks.filter(|&count| count > 0);
        let failed =
            failed.map(|count| format!("wrong results: nccl-tests reports {count} FAILED checks"));
        let error = failed.or(stopped);

        // Small requests round down to no bytes at all.
        let rows: Vec<&Row> = test.rows.iter().filter(|row| row.bytes > 0).collect();
        if rows.is_empty() {
            if error.is_some() {
                let result = Measurement::new(
                    test.named.by_itself.or(test.named.by_command).unwrap_or("nccl-tests"),
                    0,
                );
                self.importer.add(Measurement { error, ..result });
            }
            return;
        }
        let found = identify::test(&rows, &test.layout, test.named, &test.placement, self.label);
        for assumption in found.assumptions {
            self.importer.assume(assumption);
        }
        let mut curves: BTreeMap<_, Measurement> = BTreeMap::new();
        for row in rows {
            let curve = curves.entry((&row.data_type, &row.op, row.root)).or_insert_with(|| {
                let mut curve = Measurement {
                    nodes: found.nodes,
                    memory: Some("gpu".to_owned()),
                    place: test.placement.hosts(),
                    error: error.clone(),
                    ..Measurement::new(&found.name, found.ranks)
                };
                curve.set("type", &row.data_type);
                if let Some(op) = row.op.as_ref().filter(|_| found.name.contains("reduce")) {
                    curve.set("op", op);
                }
                if let Some(root) = row.root {
                    curve.set("root", root);
                }
                curve
            });
            row.add_to(curve, &test.layout, test.iterations, test.failed_checks == Some(0));
        }
        curves.into_values().for_each(|curve| self.importer.add(curve));
    }

    fn finish(mut self) -> Run {
        self.end_test();
        self.importer.finish()
    }
}

/// Splits a line where NCCL's own `host:pid:tid [gpu] NCCL INFO ...` starts, which may be in the
/// middle of a row, with no blank before it.
fn split_off_nccl_log(line: &str) -> (&str, Option<&str>) {
    let Some(mark) = line.find("] NCCL ") else {
        return (line, None);
    };
    let before = line[..mark].rsplit_once(' ').map_or("", |(before, _gpu)| before);
    let word = before.rsplit(char::is_whitespace).next().unwrap_or_default();
    let host = word.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
    let (own, logged) = line.split_at(before.len() - host.len());
    (own, Some(logged))
}
