//! `channel-bw` and `channel-lat`: the channel between two ranks, on buffers from a workspace.
//!
//! They keep as many messages in flight as `write-bw` and `send-lat` do, so the difference from
//! those is what the channel costs.

mod link;
mod pages;
mod tensorpipe;
mod traffic;

use std::time::Duration;

use anyhow::Result;
use gdrkit::Backend;
use gdrkit::channel::Config;
use gdrkit::memory::MemoryKind;

use super::Context;
use super::collective::choose;
use super::harness::latency_point;
use super::verbs::{self, Ring};
use crate::run_file::Point;
use link::Link;
use traffic::Traffic;

/// The endpoint that the flags ask for.
pub(super) fn config<B: Backend>(cx: &Context<'_, B>) -> Result<Config> {
    let mut config = match cx.memory() {
        MemoryKind::Gpu(gpu) => Config::for_gpu(gpu),
        _ => Config::for_host(),
    };
    let (options, lane) = (cx.options, cx.options.lane.as_deref());
    config.lane = lane.map(|name| choose("--lane", name)).transpose()?;
    config.require_gdr = lane.is_none() && config.gpu.is_some() && cx.job.nodes() > 1;
    config.rails = options.rails;
    // Several rails are drawn from all of `--nic`, where one is this rank's entry.
    config.nics = match options.rails {
        Some(rails @ 2..) => options.nics.iter().take(rails).cloned().collect(),
        _ => cx.viability_settings().nics.clone(),
    };
    config.nic.gid_index = options.nic_settings.gid_index;
    config.nic.max_mtu_bytes = options.nic_settings.max_mtu_bytes;
    Ok(config)
}

pub(super) fn bandwidth<B: Backend>(cx: &mut Context<'_, B>) -> Result<()> {
    let (options, link) = (cx.options, Link::open(cx)?);
    let first = cx.job.rank() == 0;
    let (sends, receives) = (first || options.bidirectional, !first || options.bidirectional);
    cx.edit(|result| {
        if let Some(depth) = options.depth {
            result.set("depth", depth);
        }
        if options.bidirectional {
            result.set("bidirectional", true);
        }
        if options.pages {
            result.set("pages", true);
        }
    });
    for bytes in cx.sizes() {
        let _scope = link.workspace.enter();
        let mut point = if options.pages {
            pages::point(cx, &link, bytes, (sends, receives))?
        } else {
            let depth = options.depth.unwrap_or(verbs::DEPTH).into();
            let ring = Ring::new(bytes, 1, 2, depth);
            let mut traffic = cx.agree(Traffic::new(&link, ring, (sends, receives)))?;
            traffic.use_each_buffer()?;
            let point = cx.measure(bytes, |count| traffic.stream(count))?;
            let wrong = Some(cx.sum(traffic.wrong_bytes()?)?);
            Point { wrong, ..point }
        };
        if options.bidirectional {
            point.gb_per_s *= 2.0;
        }
        cx.point(point);
        link.describe(cx)?;
    }
    Ok(())
}

pub(super) fn latency<B: Backend>(cx: &mut Context<'_, B>) -> Result<()> {
    verbs::check_rounds(cx)?;
    let link = Link::open(cx)?;
    for bytes in cx.sizes() {
        let _scope = link.workspace.enter();
        let ring = Ring::new(bytes, 1, verbs::SLOTS, verbs::SLOTS);
        let mut traffic = cx.agree(Traffic::new(&link, ring, (true, true)))?;
        traffic.use_each_buffer()?;
        let point = half_round_trip(cx, bytes, |count| traffic.ping_pong(count))?;
        let wrong = Some(cx.sum(traffic.wrong_bytes()?)?);
        cx.point(Point { wrong, ..point });
        link.describe(cx)?;
    }
    drop(link);
    if cx.options.baseline {
        tensorpipe::latency(cx)?;
    }
    Ok(())
}

/// The point of a ping-pong. `play` plays some rounds, and on rank 0 returns the time of each.
fn half_round_trip<B: Backend>(
    cx: &Context<'_, B>,
    bytes: u64,
    mut play: impl FnMut(u64) -> Result<Vec<Duration>>,
) -> Result<Point> {
    let iterations = cx.iterations(|count| Ok(play(count)?.iter().sum()))?;
    if let Some(warmup @ 1..) = cx.options.warmup {
        play(warmup)?;
    }
    let (times, bottleneck) = cx.watching(|| play(iterations))?;
    let half_us = |time: &Duration| time.as_secs_f64() * 1e6 / 2.0;
    let times_us: Vec<f64> = times.iter().map(half_us).collect();
    Ok(Point { bottleneck, ..latency_point(bytes, &times_us) })
}
