//! What every drawing shares: a plotters canvas that ends up inline in the page, and its colours.

use maud::{Markup, PreEscaped, html};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

/// Okabe and Ito's colours, which stay apart under the common kinds of colour blindness. Their
/// yellow is too pale for a line, so a grey stands in for it.
pub const PALETTE: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(0, 0, 0),
    RGBColor(128, 128, 128),
];
pub const INK: RGBColor = RGBColor(31, 41, 51);
pub const MUTED: RGBColor = RGBColor(91, 103, 116);
pub const GRID: RGBColor = RGBColor(229, 233, 238);

/// A rectangle that shows text under the pointer.
pub struct Hover {
    pub corners: [(i32, i32); 2],
    pub text: String,
}

/// Draws a picture of `size`, which the page scales, and lays the hovers that `paint` returns over it.
pub fn draw(
    size: (u32, u32),
    name: &str,
    paint: impl FnOnce(&Area) -> Drawn<Vec<Hover>>,
) -> Markup {
    let mut document = String::new();
    let hovers = {
        let area = SVGBackend::with_string(&mut document, size).into_drawing_area();
        paint(&area).expect("drawing into a string cannot fail")
    };
    // The outer tag is replaced, and what the style sheet sets anyway is dropped: a third of the size.
    let shapes = document.split_once('>').map_or("", |(_, shapes)| shapes);
    let shapes = [
        " opacity=\"1\"",
        " stroke=\"none\"",
        " stroke-width=\"1\"",
        " font-family=\"sans-serif\"",
        " font-size=\"10\"",
        "</svg>",
        "\n",
    ]
    .iter()
    .fold(shapes.to_owned(), |shapes, default| shapes.replace(default, ""));
    html! {
        svg viewBox={ "0 0 " (size.0) " " (size.1) } role="img" aria-label=(name) {
            (PreEscaped(shapes))
            g.hover {
                @for Hover { corners: [(left, top), (right, bottom)], text } in hovers {
                    rect x=(left) y=(top) width=(right - left) height=(bottom - top) { title { (text) } }
                }
            }
        }
    }
}

/// Text that is centred on its line, and starts, ends or is centred at its point.
pub fn font(colour: &RGBColor, anchor: HPos) -> TextStyle<'_> {
    // plotters divides the size by 1.24.
    TextStyle::from(("sans-serif", 12.4)).color(colour).pos(Pos::new(anchor, VPos::Center))
}

/// A colour for a style attribute.
pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// At most `most` characters. The end is kept, since that is where host names differ.
pub fn shorten(text: &str, most: usize) -> String {
    match text.chars().count() {
        length if length <= most => text.to_owned(),
        length => "…".chars().chain(text.chars().skip(length + 1 - most)).collect(),
    }
}
