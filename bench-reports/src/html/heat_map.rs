//! Pairs as a heat map.
//!
//! A matrix of a thousand senders by a thousand receivers would be empty and unreadable. So each host
//! is a row, each of its GPUs a group of cells, and each pair a cell at its ends. A slow part is slow
//! with every partner and shows as a whole group; its partners show one cell each.

use std::collections::BTreeMap;

use maud::{Markup, html};
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::canvas::{self, Area, Drawn, Hover, INK, MUTED};
use crate::run_file::{Endpoint, Link, Measurement, Pair};
use crate::statistics::quantile;
use crate::wording;

const WIDTH: i32 = 500;
const LABEL_WIDTH: i32 = 104;
const HEADING_HEIGHT: i32 = 20;
const HOSTS_IN_A_PANEL: usize = 32;

/// With more cells than this, only the hosts with the slowest pairs are drawn.
const MAX_CELLS: usize = 16384;

/// From the slowest up: the share of the median in percent below which a colour applies. They get
/// lighter as well as cooler, so that they also differ in grey.
const STEPS: [(f64, RGBColor, &str); 5] = [
    (60.0, RGBColor(153, 52, 4), "below 60%"),
    (80.0, RGBColor(230, 115, 20), "60 to 80%"),
    (90.0, RGBColor(250, 175, 70), "80 to 90%"),
    (97.0, RGBColor(254, 227, 160), "90 to 97%"),
    (f64::INFINITY, RGBColor(190, 220, 240), "97% or more"),
];

/// A host's pairs, by the GPU or NIC at its end.
struct Host<'a> {
    name: &'a str,
    groups: BTreeMap<Slot<'a>, Vec<&'a Pair>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slot<'a> {
    Gpu(u32),
    Nic(&'a str),
}

impl<'a> Slot<'a> {
    fn of(end: &'a Endpoint) -> Self {
        end.gpu.map_or(Self::Nic(end.nic.as_deref().unwrap_or_default()), Self::Gpu)
    }
}

struct Map<'a> {
    result: &'a Measurement,
    median: f64,
    slots: Vec<Slot<'a>>,
    /// The most cells in one group.
    group_size: usize,
}

/// The heat map of the pairs over `link`.
pub fn render(result: &Measurement, link: Link, is_simulated: bool) -> Markup {
    let mut hosts = hosts(result, link);
    let all_hosts = hosts.len();
    let groups = || hosts.iter().flat_map(|host| &host.groups);
    let mut slots: Vec<Slot> = groups().map(|(&slot, _)| slot).collect();
    slots.sort();
    slots.dedup();
    let map = Map {
        result,
        median: quantile(&result.pair_rates(link), 0.5),
        group_size: groups().map(|(_, pairs)| pairs.len()).max().unwrap_or(1),
        slots,
    };
    let cells: usize = groups().map(|(_, pairs)| pairs.len()).sum();
    if cells > MAX_CELLS {
        hosts.sort_by_cached_key(|host| {
            let rates = host.groups.values().flatten().map(|pair| pair.gb_per_s.unwrap_or(0.0));
            rates.fold(f64::INFINITY, f64::min).to_bits()
        });
        hosts.truncate((all_hosts * MAX_CELLS / cells).max(1));
    }
    let row_height = if hosts.len() <= 8 { 26 } else { 15 };
    let panel_size =
        hosts.len().div_ceil(if hosts.len() > 8 { 2 } else { 1 }).clamp(1, HOSTS_IN_A_PANEL);
    let name = format!("{link} pairs");
    html! {
        figure.heat-map {
            figcaption {
                (name)
                @if !map.median.is_nan() {
                    " " span.unit { "(share of the median, " (wording::figure(map.median)) " GB/s)" }
                }
                @if is_simulated { " " span.badge.simulated { "simulated" } }
            }
            div.pair {
                @for panel in hosts.chunks(panel_size) {
                    @let height = HEADING_HEIGHT + row_height * panel.len() as i32;
                    (canvas::draw((WIDTH as u32, height as u32), &name, |area| map.paint(area, panel, row_height)))
                }
            }
            ul.legend {
                @for (_, colour, label) in STEPS.iter().rev() {
                    li { span.swatch style={ "background:" (canvas::css(*colour)) } {} (label) }
                }
                li { span.swatch style={ "background:" (canvas::css(INK)) } {} "failed" }
            }
            @if hosts.len() < all_hosts {
                p.note { "These are the " (hosts.len()) " of " (all_hosts) " hosts with the slowest pairs." }
            }
        }
    }
}

/// The hosts in the order of their ranks.
fn hosts(result: &Measurement, link: Link) -> Vec<Host<'_>> {
    let mut hosts: Vec<Host> = Vec::new();
    let mut rows = BTreeMap::new();
    for end in &result.endpoints {
        rows.entry(&end.host).or_insert_with(|| {
            hosts.push(Host { name: &end.host, groups: BTreeMap::new() });
            hosts.len() - 1
        });
    }
    for pair in result.pairs.iter().filter(|pair| pair.link == link) {
        let (from, to) = result.ends(pair);
        for end in [from, to] {
            hosts[rows[&end.host]].groups.entry(Slot::of(end)).or_default().push(pair);
        }
    }
    hosts.retain(|host| !host.groups.is_empty());
    hosts
}

impl Map<'_> {
    fn paint(&self, area: &Area, hosts: &[Host], row_height: i32) -> Drawn<Vec<Hover>> {
        let group_width = f64::from(WIDTH - LABEL_WIDTH) / self.slots.len() as f64;
        let cell_width = (group_width - 3.0).max(1.0) / self.group_size as f64;
        let left_of = |slot: usize, cell: usize| {
            LABEL_WIDTH + (slot as f64 * group_width + cell as f64 * cell_width).round() as i32
        };
        for (index, slot) in self.slots.iter().enumerate() {
            let label = match slot {
                Slot::Gpu(gpu) if group_width > 44.0 => format!("GPU {gpu}"),
                Slot::Gpu(gpu) => gpu.to_string(),
                Slot::Nic(nic) => canvas::shorten(nic, (group_width / 7.0).max(2.0) as usize),
            };
            let middle = (left_of(index, 0) + left_of(index, self.group_size)) / 2;
            area.draw_text(&label, &canvas::font(&MUTED, HPos::Center), (middle, 9))?;
        }
        let mut hovers = Vec::new();
        for (row, host) in (0..).zip(hosts) {
            let top = HEADING_HEIGHT + row * row_height;
            let bottom = top + row_height - 2;
            let label_at = (LABEL_WIDTH - 6, (top + bottom) / 2);
            area.draw_text(
                &canvas::shorten(host.name, 14),
                &canvas::font(&INK, HPos::Right),
                label_at,
            )?;
            for (slot, pairs) in &host.groups {
                let index = self.slots.partition_point(|other| other < slot);
                let span = |from, to| [(left_of(index, from), top), (left_of(index, to), bottom)];
                // Neighbours of one colour are one rectangle, which keeps a healthy cluster small.
                let mut start = 0;
                for alike in pairs.chunk_by(|a, b| self.colour(a) == self.colour(b)) {
                    let fill = self.colour(alike[0]).filled();
                    area.draw(&Rectangle::new(span(start, start + alike.len()), fill))?;
                    start += alike.len();
                }
                hovers.push(Hover {
                    corners: span(0, pairs.len()),
                    text: self.describe(host.name, *slot, pairs),
                });
            }
        }
        Ok(hovers)
    }

    fn colour(&self, pair: &Pair) -> RGBColor {
        let step = |rate: f64| STEPS.iter().find(|step| 100.0 * rate / self.median < step.0);
        pair.gb_per_s.and_then(step).map_or(INK, |step| step.1)
    }

    fn describe(&self, host: &str, slot: Slot, pairs: &[&Pair]) -> String {
        let mut lines = Vec::new();
        for pair in pairs {
            let (from, to) = self.result.ends(pair);
            let is_sender = from.host == host && Slot::of(from) == slot;
            let (own, way, other) = if is_sender { (from, "to", to) } else { (to, "from", from) };
            if lines.is_empty() {
                lines.push(own.to_string());
            }
            let rate = pair.gb_per_s.map_or("failed".to_owned(), |r| wording::figure(r) + " GB/s");
            lines.push(match other.gpu {
                Some(gpu) if other.host == host => format!("{rate} {way} GPU {gpu}"),
                _ => format!("{rate} {way} {other}"),
            });
        }
        lines.join("\n")
    }
}
