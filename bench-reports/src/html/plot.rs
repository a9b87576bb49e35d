//! A line plot: curves with their spread, limits, and every value on hover.

use maud::{Markup, html};
use plotters::coord::ranged1d::Ranged;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::axis::{Axis, Scale};
use super::canvas::{self, Area, Drawn, GRID, Hover, INK, MUTED, PALETTE};
use crate::wording;

const SIZE: (u32, u32) = (500, 290);

/// A curve with more points than this gets no markers.
const MAX_MARKERS: usize = 40;

/// The most places along a plot that have values on hover: one for every few pixels.
const MAX_HOVERS: usize = 110;

/// The marker of each style, so that colour is never the only difference between curves.
const MARKERS: [&str; 4] = ["●", "■", "▲", "◆"];

pub struct Plot<'a> {
    pub title: String,
    /// The unit of the y axis.
    pub unit: &'a str,
    pub is_simulated: bool,
    pub x_name: &'a str,
    pub x_scale: Scale,
    pub y_scale: Scale,
    /// Names a place on the x axis, for hovering.
    pub place: &'a dyn Fn(f64) -> String,
    pub curves: &'a [Curve],
    /// Horizontal lines, each with its label.
    pub limits: Vec<(f64, String)>,
}

#[derive(Clone, Default)]
pub struct Curve {
    pub name: String,
    /// Picks the colour and the marker.
    pub style: usize,
    pub is_dashed: bool,
    pub points: Vec<(f64, f64)>,
    /// The shaded spread: x, then the lowest and the highest y.
    pub band: Vec<(f64, f64, f64)>,
}

impl Plot<'_> {
    pub fn render(&self) -> Markup {
        html! {
            figure.plot {
                figcaption {
                    (self.title) " " span.unit { "(" (self.unit) ")" }
                    @if self.is_simulated { " " span.badge.simulated { "simulated" } }
                }
                (canvas::draw(SIZE, &self.title, |area| self.paint(area)))
            }
        }
    }

    fn paint(&self, area: &Area) -> Drawn<Vec<Hover>> {
        let points = || self.curves.iter().flat_map(|curve| &curve.points);
        let bands = self.curves.iter().flat_map(|curve| &curve.band);
        let heights = (points().map(|point| point.1))
            .chain(bands.flat_map(|&(_, low, high)| [low, high]))
            .chain(self.limits.iter().map(|limit| limit.0));
        let x_axis = Axis::around(self.x_scale, points().map(|point| point.0));
        let across = x_axis.range();
        let mut chart = ChartBuilder::on(area)
            .margin_top(6)
            .margin_right(22)
            .x_label_area_size(42)
            .y_label_area_size(46)
            .build_cartesian_2d(x_axis, Axis::around(self.y_scale, heights))?;
        chart
            .configure_mesh()
            .bold_line_style(GRID)
            .axis_style(MUTED)
            .label_style(canvas::font(&MUTED, HPos::Center))
            .x_desc(self.x_name)
            .draw()?;

        let mut labelled: Vec<i32> = Vec::new();
        for (limit, label) in self.limits.iter().filter(|limit| self.y_scale.holds(limit.0)) {
            let [left, right] =
                [across.start, across.end].map(|x| chart.backend_coord(&(x, *limit)));
            area.draw(&PathElement::new([left, right], INK.mix(0.75)))?;
            if labelled.iter().all(|y| (y - left.1).abs() > 14) {
                labelled.push(left.1);
                area.draw_text(label, &canvas::font(&INK, HPos::Left), (left.0 + 6, left.1 - 9))?;
            }
        }
        let pixel = |x: f64, y: f64| {
            (self.x_scale.holds(x) && self.y_scale.holds(y)).then(|| chart.backend_coord(&(x, y)))
        };
        // The first curve matters most, so it is drawn last.
        for curve in self.curves.iter().rev() {
            curve.paint(area, &pixel)?;
        }
        let (columns, rows) = chart.plotting_area().get_pixel_range();
        let mut places: Vec<f64> =
            points().map(|p| p.0).filter(|&x| self.x_scale.holds(x)).collect();
        places.sort_by(f64::total_cmp);
        places.dedup();
        let stride = places.len().div_ceil(MAX_HOVERS).max(1);
        let places: Vec<(f64, i32)> = (places.into_iter().step_by(stride))
            .map(|x| (x, chart.backend_coord(&(x, 1.0)).0))
            .collect();
        let border = |index: usize| match index {
            0 => columns.start,
            _ if index == places.len() => columns.end,
            _ => (places[index - 1].1 + places[index].1) / 2,
        };
        let hovers = places.iter().enumerate().map(|(index, &(x, _))| Hover {
            corners: [(border(index), rows.start), (border(index + 1), rows.end)],
            text: self.values_at(x),
        });
        Ok(hovers.collect())
    }

    fn values_at(&self, x: f64) -> String {
        let mut lines = vec![(self.place)(x)];
        for curve in self.curves {
            if let Some(&(_, y)) = curve.points.iter().find(|point| point.0 == x) {
                let mut line = format!("{} {}", wording::figure(y), self.unit);
                if let Some(&(_, low, high)) = curve.band.iter().find(|band| band.0 == x) {
                    line += &format!(" ({} to {})", wording::figure(low), wording::figure(high));
                }
                if self.curves.len() > 1 {
                    line += &format!("  {}", curve.name);
                }
                lines.push(line);
            }
        }
        lines.join("\n")
    }
}

impl Curve {
    fn colour(&self) -> RGBColor {
        PALETTE[self.style % PALETTE.len()]
    }

    fn paint(&self, area: &Area, pixel: &dyn Fn(f64, f64) -> Option<(i32, i32)>) -> Drawn {
        let colour = self.colour();
        let lows = self.band.iter().filter_map(|&(x, low, _)| pixel(x, low));
        let highs = self.band.iter().rev().filter_map(|&(x, _, high)| pixel(x, high));
        let outline: Vec<_> = lows.chain(highs).collect();
        match outline[..] {
            [] => {}
            [low, high] => {
                area.draw(&PathElement::new([low, high], colour.mix(0.3).stroke_width(6)))?
            }
            _ => area.draw(&Polygon::new(outline, colour.mix(0.2)))?,
        }

        let mut line: Vec<_> = self.points.iter().filter_map(|&(x, y)| pixel(x, y)).collect();
        line.dedup();
        // plotters would draw each dash as an element; the style sheet dashes lines of width 3.
        let width = if self.is_dashed { 3 } else { 2 };
        area.draw(&PathElement::new(line.clone(), colour.stroke_width(width)))?;
        if line.len() > MAX_MARKERS || (self.is_dashed && line.len() > 1) {
            return Ok(());
        }
        let fill = if self.is_dashed { colour.into() } else { colour.filled() };
        for (x, y) in line {
            match self.style % MARKERS.len() {
                _ if self.is_dashed => area.draw(&Circle::new((x, y), 6, fill)),
                0 => area.draw(&Circle::new((x, y), 3, fill)),
                1 => area.draw(&Rectangle::new([(x - 3, y - 3), (x + 3, y + 3)], fill)),
                2 => area.draw(&Polygon::new([(x, y - 4), (x + 4, y + 3), (x - 4, y + 3)], fill)),
                _ => {
                    area.draw(&Polygon::new([(x, y - 4), (x + 4, y), (x, y + 4), (x - 4, y)], fill))
                }
            }?;
        }
        Ok(())
    }
}

/// The key to `curves`. `band` says what shading means, and is shown if there is any.
pub fn legend(curves: &[Curve], band: &str) -> Markup {
    html! {
        ul.legend {
            @for curve in curves {
                li {
                    span.key.dashed[curve.is_dashed] style={ "color:" (canvas::css(curve.colour())) } {
                        @if !curve.is_dashed { (MARKERS[curve.style % MARKERS.len()]) }
                    }
                    (curve.name)
                }
            }
            @if curves.iter().any(|curve| !curve.band.is_empty()) { li { span.swatch.band {} (band) } }
        }
    }
}
