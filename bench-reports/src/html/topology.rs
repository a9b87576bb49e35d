//! A node's GPUs, and the path from each to its NIC.

use maud::{Markup, html};
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::canvas::{self, Area, Drawn, GRID, Hover, INK, MUTED, PALETTE};
use super::parts;
use crate::run_file::{NicPlacement, Topology};
use crate::table::grids;

const WIDTH: i32 = 500;
const BOX_WIDTH: i32 = 158;
const ROW_HEIGHT: i32 = 32;

/// Each kind of path, nearest first, with its colour and its meaning.
const PATHS: [(&str, RGBColor, &str); 5] = [
    ("PIX", PALETTE[0], "through one PCIe switch: full speed"),
    ("PXB", PALETTE[0], "through several PCIe switches: full speed"),
    ("PHB", PALETTE[1], "through a CPU's root complex: often slower"),
    ("NODE", PALETTE[1], "between root complexes of one CPU: often slower"),
    ("SYS", PALETTE[5], "between sockets: slowest"),
];

pub fn render(topology: &Topology) -> Markup {
    // NICs stand in the order of their GPUs, so that few lines cross.
    let mut nics: Vec<&NicPlacement> = topology.nics.iter().collect();
    nics.sort_by_cached_key(|nic| {
        let user = topology.gpus.iter().position(|gpu| gpu.nic.as_ref() == Some(&nic.name));
        user.unwrap_or(usize::MAX)
    });
    let height = ROW_HEIGHT * topology.gpus.len().max(nics.len()).max(1) as i32;
    let is_used = |path: &str| topology.gpus.iter().any(|gpu| gpu.path.as_deref() == Some(path));
    html! {
        div.pair {
            figure.topology {
                (canvas::draw((WIDTH as u32, height as u32), "Each GPU's path to its NIC", |area| {
                    paint(area, topology, &nics, height)
                }))
            }
            ul.legend.paths {
                @for (path, colour, meaning) in PATHS.iter().filter(|path| is_used(path.0)) {
                    li { span.key style={ "color:" (canvas::css(*colour)) } {} span { b { (path) } " " (meaning) } }
                }
            }
        }
        (parts::table(&grids::topology(topology)))
    }
}

fn paint(
    area: &Area,
    topology: &Topology,
    nics: &[&NicPlacement],
    height: i32,
) -> Drawn<Vec<Hover>> {
    let middle = |index: usize, count: usize| (2 * index as i32 + 1) * height / (2 * count as i32);
    let mut hovers = Vec::new();
    let mut device = |left: i32,
                      y: i32,
                      labels: [&str; 2],
                      fill: RGBColor,
                      facts: Vec<String>|
     -> Drawn {
        let corners = [(left, y - 13), (left + BOX_WIDTH, y + 13)];
        area.draw(&Rectangle::new(corners, fill.filled()))?;
        area.draw_text(
            &canvas::shorten(labels[0], 12),
            &canvas::font(&INK, HPos::Left),
            (left + 8, y),
        )?;
        area.draw_text(labels[1], &canvas::font(&MUTED, HPos::Right), (left + BOX_WIDTH - 8, y))?;
        hovers.push(Hover { corners, text: facts.join("\n") });
        Ok(())
    };
    let numa = |node: Option<u32>| node.map(|node| format!("NUMA {node}"));

    for (index, gpu) in topology.gpus.iter().enumerate() {
        let y = middle(index, topology.gpus.len());
        let name = format!("GPU {}", gpu.index);
        let facts = [Some(name.clone()), gpu.name.clone(), gpu.pci.clone()];
        let facts = facts.into_iter().flatten().chain(gpu.reasons.clone()).collect();
        let (remark, fill) = match gpu.reasons.is_empty() {
            true => (numa(gpu.numa).unwrap_or_default(), RGBColor(221, 235, 247)),
            false => ("no GDR".to_owned(), RGBColor(251, 221, 200)),
        };
        device(0, y, [&name, &remark], fill, facts)?;

        let Some(nic) = nics.iter().position(|nic| Some(&nic.name) == gpu.nic.as_ref()) else {
            area.draw_text("no NIC", &canvas::font(&MUTED, HPos::Left), (BOX_WIDTH + 10, y))?;
            continue;
        };
        let path = gpu.path.as_deref().unwrap_or_default();
        let colour = PATHS.iter().find(|known| known.0 == path).map_or(MUTED, |known| known.1);
        let (bend, end) = (BOX_WIDTH + 60, (WIDTH - BOX_WIDTH, middle(nic, nics.len())));
        area.draw(&PathElement::new([(BOX_WIDTH, y), (bend, y), end], colour.stroke_width(2)))?;
        area.draw_text(
            &canvas::shorten(path, 5),
            &canvas::font(&INK, HPos::Left),
            (BOX_WIDTH + 14, y - 9),
        )?;
    }
    for (index, nic) in nics.iter().enumerate() {
        let rate = nic.gbit_per_s.map(|rate| format!("{rate:.0} Gb/s"));
        let facts = [Some(nic.name.clone()), nic.pci.clone(), numa(nic.numa)];
        let labels = [nic.name.as_str(), rate.as_deref().unwrap_or_default()];
        let facts = facts.into_iter().flatten().collect();
        device(WIDTH - BOX_WIDTH, middle(index, nics.len()), labels, GRID, facts)?;
    }
    Ok(hovers)
}
