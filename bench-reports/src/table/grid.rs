//! A table's contents, apart from how it is drawn: the terminal, the page and Markdown share them.

use comfy_table::{CellAlignment, Table, presets};

/// Columns and rows of text.
#[derive(Debug, Default)]
pub struct Grid {
    /// Only those that have a value in some row.
    pub columns: Vec<Column>,
    /// Each with a cell for every column.
    pub rows: Vec<Row>,
    omitted: usize,
}

/// A column of a [`Grid`].
#[derive(Debug)]
pub struct Column {
    /// Its name, and perhaps its unit on a second line.
    pub heading: String,
    /// Whether it is aligned to the right.
    pub is_number: bool,
}

/// A row of a [`Grid`].
#[derive(Clone, Debug, Default)]
pub struct Row {
    /// Its text.
    pub cells: Vec<String>,
    /// Whether it shows something that is wrong.
    pub is_flagged: bool,
}

/// Makes a [`Grid`] with a row for each item, column by column.
pub struct GridBuilder<'a, T> {
    items: &'a [T],
    grid: Grid,
}

impl Grid {
    /// Starts a grid with a row for each item.
    pub fn of<T>(items: &[T]) -> GridBuilder<'_, T> {
        let rows = vec![Row::default(); items.len()];
        GridBuilder { items, grid: Self { rows, ..Self::default() } }
    }

    /// The first `most` rows.
    pub fn truncated(mut self, most: usize) -> Self {
        self.omitted += self.rows.len().saturating_sub(most);
        self.rows.truncate(most);
        self
    }

    /// A sentence for below the table, if rows were cut.
    pub fn omission(&self) -> Option<String> {
        (self.omitted > 0).then(|| format!("{} more rows are not shown.", self.omitted))
    }

    /// The grid for a terminal; nothing if it has no rows.
    pub fn to_text(&self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut table = Table::new();
        table.load_preset(presets::NOTHING);
        table.set_header(self.columns.iter().map(|column| &column.heading));
        table.add_rows(self.rows.iter().map(|row| &row.cells));
        for (drawn, column) in table.column_iter_mut().zip(&self.columns) {
            if column.is_number {
                drawn.set_cell_alignment(CellAlignment::Right);
            }
        }
        let mut lines = vec![table.trim_fmt()];
        lines.extend(self.omission());
        lines.join("\n")
    }

    /// The grid as a Markdown table.
    pub fn to_markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
        let columns = || self.columns.iter();
        let rule = |column: &Column| if column.is_number { "--:" } else { "---" }.to_owned();
        let head = [
            columns().map(|column| escape_markdown(&column.heading)).collect(),
            columns().map(rule).collect(),
        ];
        let cells = |row: &Row| row.cells.iter().map(|cell| escape_markdown(cell)).collect();
        let lines = head.into_iter().chain(self.rows.iter().map(cells));
        lines.map(line).collect::<Vec<_>>().join("\n")
    }
}

impl<T> GridBuilder<'_, T> {
    /// Adds a column of words, unless no row has any.
    pub fn text(self, heading: &str, cell: impl Fn(&T) -> Option<String>) -> Self {
        self.column(heading, false, cell)
    }

    /// Adds a column of figures, unless no row has one.
    pub fn number(self, heading: &str, cell: impl Fn(&T) -> Option<String>) -> Self {
        self.column(heading, true, cell)
    }

    /// Marks the rows that show something wrong.
    pub fn flag(mut self, is_wrong: impl Fn(&T) -> bool) -> Self {
        for (row, item) in self.grid.rows.iter_mut().zip(self.items) {
            row.is_flagged = is_wrong(item);
        }
        self
    }

    /// The finished grid.
    pub fn build(self) -> Grid {
        self.grid
    }

    fn column(
        mut self,
        heading: &str,
        is_number: bool,
        cell: impl Fn(&T) -> Option<String>,
    ) -> Self {
        let cells: Vec<Option<String>> = self.items.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            let heading = heading.to_owned();
            self.grid.columns.push(Column { heading, is_number });
            for (row, cell) in self.grid.rows.iter_mut().zip(cells) {
                row.cells.push(cell.unwrap_or_default());
            }
        }
        self
    }
}

/// Keeps text from becoming markup, a link, a table's border or a mention.
pub fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' => escaped.extend(['\\', c]),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '&' => escaped.push_str("&amp;"),
            '@' => escaped.push_str("@&#8203;"),
            _ if c.is_control() => escaped.push(' '),
            _ => escaped.push(c),
        }
    }
    escaped
}
