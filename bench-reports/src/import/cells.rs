//! A log's lines as cells, and its figures with the precision that they were printed with.

/// The text without colour codes and Open MPI's tags, and with `\n` for every kind of line end.
pub fn plain_text(text: &str) -> String {
    let text = anstream::adapter::strip_str(text).to_string();
    // A tag such as `[1,0]<stdout>:` precedes each write, and a row takes several.
    let pieces = text.split_inclusive("]<stdout>:").map(|piece| {
        let tagged = piece.strip_suffix("]<stdout>:").and_then(|rest| rest.rsplit_once('['));
        tagged.map_or(piece, |(before, _)| before)
    });
    let text: String = pieces.collect();
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{2212}', "-")
}

/// The lines, numbered from 1.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines())
}

/// Splits at blanks, and at the separators of a spreadsheet or a Markdown table. A lone `#` is no
/// cell, since people add and remove those.
pub fn split(line: &str) -> Vec<&str> {
    line.split(|c: char| c.is_whitespace() || matches!(c, ',' | ';' | '|' | '"'))
        .filter(|cell| !matches!(*cell, "" | "#"))
        .collect()
}

/// Where `word` stands among `cells`, in any letter case and with or without a leading `#`.
pub fn position(cells: &[&str], word: &str) -> Option<usize> {
    let is_word = |cell: &&str| cell.trim_start_matches('#').eq_ignore_ascii_case(word);
    cells.iter().position(is_word)
}

/// The cell after `word`.
pub fn after<'a>(cells: &[&'a str], word: &str) -> Option<&'a str> {
    cells.get(position(cells, word)? + 1).copied()
}

/// A number that is not negative, as a program printed it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub value: f64,
    /// How far the true value may lie from it: half a unit in the last printed place.
    pub rounding: f64,
}

impl Figure {
    pub fn parse(cell: &str) -> Option<Self> {
        let value = cell.parse().ok().filter(|value| (0.0..1e30).contains(value))?;
        let (digits, exponent) = cell.split_once(['e', 'E']).unwrap_or((cell, "0"));
        let decimals = digits.split_once('.').map_or(0, |(_, rest)| rest.len());
        let rounding = 0.5 * 10f64.powf(exponent.parse::<f64>().ok()? - decimals as f64);
        Some(Self { value, rounding })
    }

    pub fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, rounding: self.rounding * factor }
    }

    pub fn low(self) -> f64 {
        self.value - self.rounding
    }

    pub fn high(self) -> f64 {
        self.value + self.rounding
    }

    /// Whether two figures for one quantity are within rounding and a few percent of each other.
    pub fn agrees_with(self, other: Self) -> bool {
        self.low() <= 1.03 * other.high() && other.low() <= 1.03 * self.high()
    }

    /// This figure, unless it is printed too coarsely (as `0.00` is) and `derived` is finer.
    pub fn refined_by(self, derived: Self) -> f64 {
        let coarse = self.rounding > self.value / 1000.0;
        if coarse && derived.rounding < self.rounding && self.agrees_with(derived) {
            derived.value
        } else {
            self.value
        }
    }
}
