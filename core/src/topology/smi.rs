//! The reader of `nvidia-smi topo -m` text.
//!
//! The text is taken as a run of words, not as columns, so tabs turned into spaces, wrapped
//! lines, a launcher's prefixes and Markdown tables all read the same.

use super::smi_tree::{Cell, Column, Matrix};
use super::{MAX_DEVICES, PathType, Topology, TopologyError};

type Result<T> = std::result::Result<T, TopologyError>;

const PEER_STATUSES: [&str; 7] = ["OK", "CNS", "GNS", "TNS", "NS", "DR", "U"];

#[derive(Clone, Copy)]
struct Word<'a> {
    text: &'a str,
    line: usize,
}

impl Word<'_> {
    fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    fn is_gpu(&self) -> bool {
        let number = self.text.get(3..).map(str::parse::<u32>);
        matches!(number, Some(Ok(_))) && self.text[..3].eq_ignore_ascii_case("GPU")
    }

    fn cell(&self) -> Option<Cell> {
        let text = self.text.to_ascii_uppercase();
        match text.strip_prefix("NV") {
            Some(count) => count.parse::<u8>().ok().map(|n| Cell::NvLink(n.into())),
            None if text == "X" => Some(Cell::Path(PathType::Loc)),
            // Drivers before 2018 said SOC.
            None if text == "SOC" => Some(Cell::Path(PathType::Sys)),
            None => text.parse().ok().map(Cell::Path),
        }
    }
}

/// Reads the first matrix of `text`, or gives `None` if there is none.
pub(super) fn read(text: &str) -> Option<Result<Topology>> {
    let words = words(text);
    // `nvidia-smi topo -p2p` prints a matrix of the same shape, and bug reports hold both.
    let mut starts = (0..words.len().saturating_sub(1))
        .filter(|&at| words[at].is_gpu() && words[at + 1].is("X"));
    let is_peer_status = |word: &Word| PEER_STATUSES.iter().any(|status| word.is(status));
    let first_row = starts.find(|&at| !words.get(at + 2).is_some_and(is_peer_status));
    let header = match first_row {
        Some(row) => words[..row].iter().rposition(|w| w.is(words[row].text)),
        None => words.windows(2).position(|w| starts_header(w[0], w[1])),
    };
    match (header, first_row) {
        (Some(header), _) => Some(read_matrix(&words[header..]).map(Matrix::into_topology)),
        (None, Some(row)) => Some(Err(TopologyError::at(
            words[row].line,
            "the matrix has no header line (GPU0 GPU1 ...) above this row",
        ))),
        (None, None) => None,
    }
}

fn starts_header(first: Word, second: Word) -> bool {
    first.is("GPU0") && ["GPU1", "NIC0", "CPU"].iter().any(|next| second.is(next))
}

fn words(text: &str) -> Vec<Word<'_>> {
    let is_gap = |c: char| c.is_whitespace() || matches!(c, '|' | ';' | '"' | '\u{200b}');
    let lines = text.lines().zip(1..);
    lines
        .flat_map(|(text, line)| {
            let words = text.split(is_gap).map(without_escapes);
            words.map(move |text| Word { text, line })
        })
        .filter(|word| !word.text.is_empty())
        .collect()
}

/// Drops terminal codes such as `ESC[4m` around a word. Pasting loses or respells the `ESC`.
fn without_escapes(word: &str) -> &str {
    if !word.contains('[') {
        return word;
    }
    let pieces = word.split('[').enumerate().map(|(index, piece)| {
        let after_code = piece.trim_start_matches(|c: char| c.is_ascii_digit());
        let piece = after_code.strip_prefix('m').filter(|_| index > 0).unwrap_or(piece);
        let spelled = ["\\x1b", "\\033", "\\u001b", "\\e", "ESC"];
        let piece = spelled.iter().fold(piece, |at, esc| at.trim_end_matches(esc));
        piece.trim_matches(|c: char| !c.is_ascii_alphanumeric())
    });
    pieces.max_by_key(|piece| piece.len()).unwrap_or_default()
}

/// `words` starts at the header.
fn read_matrix(words: &[Word]) -> Result<Matrix> {
    let first_row = find_label(&words[1..], words[0].text).map_or(words.len(), |at| at + 1);
    let (header, mut rest) = words.split_at(first_row);
    let labels = labels(header)?;
    let numa_from_end = numa_column_from_end(&header[labels.len()..]);
    let mut matrix = Matrix::default();
    let mut last_line = header[labels.len() - 1].line;
    for (index, label) in labels.iter().enumerate() {
        let mut column =
            Column { is_gpu: label.is_gpu(), name: label.text.to_owned(), numa_node: None };
        match find_label(rest, label.text).filter(|&at| is_row(&rest[at..], index)) {
            Some(at) => {
                let row = read_row(&rest[at..], labels, &matrix.rows)?;
                last_line = rest[at + labels.len()].line;
                rest = &rest[at + labels.len() + 1..];
                let next = labels.get(index + 1).map_or("Legend:", |next| next.text);
                let is_extra = |word: &&Word| word.line == last_line && !word.is(next);
                let extras = &rest[..rest.iter().take_while(is_extra).count()];
                let numa = numa_from_end.and_then(|back| extras.iter().nth_back(back));
                column.numa_node = numa.and_then(|word| word.text.parse().ok());
                matrix.rows.push(row);
            }
            // The GPUs' rows say all that matters, and often only they are pasted.
            None if labels[matrix.rows.len()..].iter().all(|at| !at.is_gpu())
                && labels[..matrix.rows.len()].iter().all(Word::is_gpu) => {}
            None => {
                let reason = format!("the row of {} should follow this line", label.text);
                return Err(TopologyError::at(last_line, reason));
            }
        }
        matrix.columns.push(column);
    }
    for column in matrix.columns.iter_mut().filter(|column| !column.is_gpu) {
        let entry = find_label(rest, &format!("{}:", column.name));
        if let Some([key, name]) = entry.and_then(|at| rest.get(at..at + 2))
            && key.line == name.line
        {
            column.name = name.text.to_owned();
        }
    }
    Ok(matrix)
}

fn find_label(words: &[Word], label: &str) -> Option<usize> {
    words.iter().position(|word| word.is(label))
}

/// Whether a label starts its row, rather than standing in the header of a later matrix.
fn is_row(words: &[Word], index: usize) -> bool {
    index == 0 || words.iter().skip(1).take(2).any(|word| word.cell().is_some())
}

/// The header's words that name devices.
fn labels<'a>(header: &'a [Word<'a>]) -> Result<&'a [Word<'a>]> {
    let line = header[0].line;
    let count = find_label(header, "CPU")
        .unwrap_or_else(|| header.iter().take_while(|word| word.line == line).count());
    if count > MAX_DEVICES {
        let reason = format!("more than {MAX_DEVICES} GPUs and NICs");
        return Err(TopologyError::at(line, reason));
    }
    let labels = &header[..count];
    for (index, label) in labels.iter().enumerate() {
        if find_label(&labels[..index], label.text).is_some() {
            let reason = format!("the header names {} twice", label.text);
            return Err(TopologyError::at(label.line, reason));
        }
    }
    Ok(labels)
}

/// Where `NUMA Affinity` is among a row's last words. The cell before it may be blank.
fn numa_column_from_end(titles: &[Word]) -> Option<usize> {
    let has = |first, second| titles.windows(2).any(|w| w[0].is(first) && w[1].is(second));
    has("NUMA", "Affinity").then(|| usize::from(has("NUMA", "ID")))
}

/// `words` starts at the row's label, and `above` holds the rows before it.
fn read_row(words: &[Word], labels: &[Word], above: &[Vec<Cell>]) -> Result<Vec<Cell>> {
    let name = words[0].text;
    let error = |reason: String| Err(TopologyError::at(words[0].line, reason));
    let row: Vec<Cell> = words[1..].iter().map_while(Word::cell).collect();
    if row.len() != labels.len() {
        let (cells, columns) = (row.len(), labels.len());
        return match words.get(cells + 1) {
            Some(word) if cells < columns && word.line == words[cells].line => error(format!(
                "expected X, NV#, PIX, PXB, PHB, NODE or SYS from {name} to {}, found {:?}",
                labels[cells].text, word.text
            )),
            _ => error(format!(
                "the row of {name} has {cells} cells, but the header names {columns} devices"
            )),
        };
    }
    let index = above.len();
    for (other, cell) in row.iter().enumerate() {
        let (to, text) = (labels[other].text, words[other + 1].text);
        if (*cell == Cell::Path(PathType::Loc)) != (other == index) {
            return error(format!(
                "{name} to {to} is {text}, but X must stand where a device meets itself, and only there"
            ));
        }
        if above.get(other).is_some_and(|mirror| mirror[index] != *cell) {
            return error(format!("{name} to {to} is {text}, but the row of {to} says otherwise"));
        }
    }
    Ok(row)
}
