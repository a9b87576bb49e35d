//! One row of an nccl-tests table, and the heading that says what its columns are.

use anyhow::{Context, Result, ensure};

use crate::import::cells::{self, Figure};
use crate::run_file::{Measurement, Point, bus_factor};

/// The columns of a table. The default is that of releases since August 2022.
pub struct Layout {
    /// How many cells a launcher or a logger puts before each line.
    pub prefix: usize,
    pub has_op: bool,
    has_root: bool,
    /// The columns for each of out of place and in place.
    half_width: usize,
    halves: usize,
    /// Whether the check's column is the largest deviation, which may be above 0 and still pass.
    pub has_deviation: bool,
    /// Whether `-C 1` put the CPU's time in place of the operation's.
    has_cpu_time: bool,
    has_timestamp: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            prefix: 0,
            has_op: true,
            has_root: true,
            half_width: 4,
            halves: 2,
            has_deviation: false,
            has_cpu_time: false,
            has_timestamp: false,
        }
    }
}

impl Layout {
    pub fn from_heading(row: &[&str]) -> Option<Self> {
        let find = |word| cells::position(row, word);
        let (prefix, _, first) = (find("size")?, find("count")?, find("algbw")?);
        let second = cells::position(&row[first + 1..], "algbw");
        Some(Self {
            prefix,
            has_op: find("redop").is_some(),
            has_root: find("root").is_some(),
            half_width: second.map_or(4, |gap| (gap + 1).max(4)),
            halves: 1 + usize::from(second.is_some()),
            has_deviation: find("error").is_some(),
            has_cpu_time: find("cputime").is_some(),
            has_timestamp: find("timestamp").is_some(),
        })
    }
}

pub struct Row {
    pub bytes: u64,
    pub count: u64,
    pub data_type: String,
    pub op: Option<String>,
    pub root: Option<u32>,
    pub out_of_place: Half,
    pub in_place: Option<Half>,
}

#[derive(Clone, Copy)]
pub struct Half {
    time_us: Figure,
    pub algbw: Figure,
    pub busbw: Figure,
    /// Wrong elements or the largest deviation; `None` if not checked.
    pub check: Option<f64>,
}

impl Row {
    /// Where a row starts among a line's cells: two whole numbers, then a type.
    pub fn start(cells: &[&str]) -> Option<usize> {
        cells.windows(3).position(|cells| {
            cells[..2].iter().all(|cell| cell.parse::<u64>().is_ok())
                && element_bytes(cells[2]).is_some()
        })
    }

    /// Reads the cells from the size on; `None` if there are too few.
    pub fn parse(cells: &[&str], layout: &Layout) -> Result<Option<Self>> {
        let [bytes, count, data_type, rest @ ..] = cells else {
            return Ok(None);
        };
        // Old all-to-all tables head a `redop` column and leave it blank.
        let op = rest.first().filter(|cell| cell.starts_with(char::is_alphabetic));
        let rest = &rest[usize::from(op.is_some())..];
        let root_width = usize::from(layout.has_root);
        let width = root_width + layout.halves * layout.half_width;
        if rest.len() < width {
            return Ok(None);
        }
        ensure!(
            layout.has_timestamp || rest.get(width).is_none_or(|cell| cell.parse::<f64>().is_err()),
            "the row has more columns than its heading (numbers take a decimal point and no \
             thousands separator)"
        );
        let mut halves = rest[root_width..width].chunks(layout.half_width);
        Ok(Some(Self {
            bytes: bytes.parse().context("its size is not a whole number")?,
            count: count.parse().context("its count is not a whole number")?,
            data_type: data_type.to_ascii_lowercase(),
            op: op.map(|op| op.to_ascii_lowercase()).filter(|op| op != "none"),
            root: rest[..root_width].first().and_then(|root| root.parse().ok()),
            out_of_place: Half::parse(halves.next().unwrap_or_default())?,
            in_place: (halves.next())
                .filter(|half| !half[0].eq_ignore_ascii_case("N/A"))
                .map(Half::parse)
                .transpose()?,
        }))
    }

    /// How many times `count` fits into the size: 1, or the number of ranks.
    pub fn shares(&self) -> Option<u64> {
        let share_bytes = self.count.checked_mul(element_bytes(&self.data_type)?)?;
        self.bytes.checked_div(share_bytes)
    }

    /// Adds this row to its curve. `passed` says that the footer reports no failed check.
    pub fn add_to(
        &self,
        curve: &mut Measurement,
        layout: &Layout,
        iterations: Option<u64>,
        passed: bool,
    ) {
        let kilobytes = self.bytes as f64 / 1e3;
        let time_us = |half: &Half| match layout.has_cpu_time {
            true => (half.algbw.value >= 0.5).then(|| kilobytes / half.algbw.value),
            false => Some(half.time_us.value).filter(|time| time.is_normal()),
        };
        let half = &self.out_of_place;
        let Some(time) = time_us(half) else {
            let note = "sizes whose time cannot be told from the file are left out";
            return curve.notes.push(note.to_owned());
        };
        let derived = Figure {
            value: kilobytes / time,
            rounding: kilobytes / time * half.time_us.rounding / time,
        };
        if !half.algbw.agrees_with(derived) {
            let note = "algbw in this file is not size / time, as in old releases of all-gather \
                        and reduce-scatter; it is kept as printed";
            curve.notes.push(note.to_owned());
        }
        let checks = [Some(half), self.in_place.as_ref()].into_iter().flatten();
        let check = checks.filter_map(|half| half.check).reduce(f64::max);
        curve.points.push(Point {
            gb_per_s: half.algbw.refined_by(derived),
            busbw_gb_per_s: Some(
                (half.busbw).refined_by(derived.times(bus_factor(&curve.name, curve.ranks))),
            ),
            wrong: match layout.has_deviation {
                true => check.filter(|&deviation| passed || deviation == 0.0).map(|_| 0),
                false => check.map(|wrong| wrong as u64),
            },
            count: Some(self.count),
            iterations,
            in_place_time_us: self.in_place.as_ref().and_then(time_us),
            ..Point::new(self.bytes, time)
        });
    }
}

impl Half {
    fn parse(cells: &[&str]) -> Result<Self> {
        let figure = |index: usize, column: &str| {
            let cell = cells[index];
            Figure::parse(cell).with_context(|| format!("`{cell}` under {column} is not a number"))
        };
        let is_checked = !cells[3].eq_ignore_ascii_case("N/A");
        Ok(Self {
            time_us: figure(0, "time")?,
            algbw: figure(1, "algbw")?,
            busbw: figure(2, "busbw")?,
            check: is_checked.then(|| figure(3, "#wrong")).transpose()?.map(|check| check.value),
        })
    }
}

fn element_bytes(data_type: &str) -> Option<u64> {
    Some(match data_type.to_ascii_lowercase().as_str() {
        "int8" | "uint8" | "f8e4m3" | "f8e5m2" => 1,
        "half" | "bfloat16" => 2,
        "int32" | "uint32" | "float" => 4,
        "int64" | "uint64" | "double" => 8,
        _ => return None,
    })
}
