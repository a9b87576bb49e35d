//! The CSV form: a header `op,id,bytes,stream`, then `alloc`, `free` and `step` rows.

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;

use super::{Builder, Trace};

/// How many lines of titles or logs may stand above the header.
const MAX_PREAMBLE_LINES: usize = 1000;

struct Header {
    delimiter: u8,
    width: usize,
    op: usize,
    id: usize,
    bytes: usize,
    stream: Option<usize>,
}

fn rows(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(csv::Trim::All).comment(Some(b'#'));
    builder.delimiter(delimiter).from_reader(text.as_bytes())
}

impl Header {
    fn of(line: &str) -> Option<Self> {
        b",;\t|".iter().find_map(|&delimiter| {
            let cells = rows(line, delimiter).into_records().next()?.ok()?;
            let column = |name: &str| cells.iter().position(|cell| cell.eq_ignore_ascii_case(name));
            let (op, id, bytes) = (column("op")?, column("id")?, column("bytes")?);
            Some(Self { delimiter, width: cells.len(), op, id, bytes, stream: column("stream") })
        })
    }

    fn read(&self, row: &StringRecord, builder: &mut Builder<String>) -> Result<()> {
        let cell = |column: usize| whole(row.get(column).unwrap_or_default());
        ensure!(
            row.iter().skip(self.width).all(str::is_empty),
            "it has more cells than the header; write sizes without separators"
        );
        let id = || {
            Some(cell(self.id).to_owned()).filter(|id| !id.is_empty()).context("the id is missing")
        };
        let bytes = || {
            let text = cell(self.bytes);
            text.parse::<u64>().ok().with_context(|| {
                format!("the size {} is not a whole number of bytes, such as 1048576", quote(text))
            })
        };
        match cell(self.op).to_ascii_lowercase().as_str() {
            "alloc" => {
                let stream = self.stream.map(cell).filter(|name| !name.is_empty()).unwrap_or("0");
                builder.alloc(id()?, bytes()?, stream.to_owned())?;
            }
            "free" => {
                let allocated = builder.free(&id()?)?;
                let freed = if cell(self.bytes).is_empty() { allocated } else { bytes()? };
                ensure!(
                    freed == allocated,
                    "block {} has {allocated} bytes, and is freed with {freed}",
                    id()?
                );
            }
            "step" => builder.step(),
            // Traces that were joined repeat their header.
            "op" => {}
            _ if row.iter().all(str::is_empty) => {}
            op => bail!("the op {} is not alloc, free or step", quote(op)),
        }
        Ok(())
    }
}

/// pandas writes `512.0` in a column that has empty cells.
fn whole(cell: &str) -> &str {
    cell.strip_suffix(".0").unwrap_or(cell)
}

fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

pub(super) fn parse(text: &str) -> Result<Trace> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = text.split_inclusive('\n').take(MAX_PREAMBLE_LINES).scan(0, |end, line| {
        *end += line.len();
        Some((line, *end))
    });
    let (header, body) = (lines.find_map(|(line, end)| Some((Header::of(line)?, end)))).context(
        "it is neither a PyTorch memory snapshot nor a table with the header op,id,bytes,stream",
    )?;
    let (mut reader, mut row, mut builder) =
        (rows(&text[body..], header.delimiter), StringRecord::new(), Builder::new());
    while reader.read_record(&mut row)? {
        header.read(&row, &mut builder).with_context(|| {
            // The reader's own count points at any empty lines before the row.
            let read = &text.as_bytes()[..body + reader.position().byte() as usize - 1];
            format!("line {}", 1 + read.iter().filter(|&&byte| byte == b'\n').count())
        })?;
    }
    Ok(builder.trace)
}
