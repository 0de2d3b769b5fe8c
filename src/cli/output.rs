//! Printing results, as a table for people or JSON for programs.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::SystemTime;

use comfy_table::{Table, presets};
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use unicode_properties::{GeneralCategory, UnicodeGeneralCategory};

use crate::base::error::{Result, error};
use crate::client::Run;
use crate::model::{GeneratorId, GeneratorInfo, GeneratorKind};
use crate::wire;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// What a command has to say.
#[derive(Default)]
pub struct Report {
    /// An object whose fields are values or lists of flat objects. Tables are drawn from it, so
    /// that both formats always say the same.
    fields: Option<Value>,
    /// What is printed if there are no fields, and in place of their tables.
    raw: Vec<u8>,
    exit_code: u8,
    on_stderr: bool,
    json_only: Map<String, Value>,
    conclusion: String,
    afterword: Vec<String>,
}

impl Report {
    pub fn new(fields: Value) -> Self {
        Self { fields: Some(fields), ..Self::default() }
    }

    /// Bytes for stdout, whatever the format.
    pub fn raw(raw: Vec<u8>) -> Self {
        Self { raw, ..Self::default() }
    }

    /// Lines for stderr, printed last so that a long table does not scroll them away.
    pub fn followed_by(self, afterword: Vec<String>) -> Self {
        Self { afterword, ..self }
    }

    /// A field for programs, of something that people are told on stderr.
    pub fn with_json_only(mut self, name: &str, value: Value) -> Self {
        self.json_only.insert(name.to_owned(), value);
        self
    }

    /// A field for programs, and for people a sentence below the tables.
    pub fn concluding(mut self, name: &str, sentence: Option<String>) -> Self {
        self.conclusion.extend(sentence.iter().map(|it| visible(it) + "\n"));
        self.with_json_only(name, sentence.into())
    }

    /// For people, in place of the tables that the fields would give.
    pub fn shown_as(self, text: String) -> Self {
        Self { raw: text.into(), ..self }
    }

    pub fn with_exit_code(self, exit_code: u8) -> Self {
        Self { exit_code, ..self }
    }

    /// For a command that has used stdout for its data.
    pub fn on_stderr(self) -> Self {
        Self { on_stderr: true, ..self }
    }

    /// All that JSON would show.
    pub fn into_fields(self) -> Value {
        joined(self.fields.unwrap_or_default(), self.json_only.into())
    }

    pub fn is_success(&self) -> bool {
        self.exit_code == 0
    }

    /// Returns the exit code.
    pub fn print(self, format: Format) -> Result<u8> {
        let bytes = match (self.fields, format) {
            (None, _) => self.raw,
            (Some(fields), Format::Json) => {
                format!("{:#}\n", joined(fields, self.json_only.into())).into()
            }
            (Some(_), Format::Table) if !self.raw.is_empty() => self.raw,
            (Some(fields), Format::Table) => {
                let gap = if self.conclusion.is_empty() { "" } else { "\n" };
                [&tables(&fields), gap, &self.conclusion].concat().into()
            }
        };
        let stream: &mut dyn Write =
            if self.on_stderr { &mut io::stderr() } else { &mut io::stdout() };
        let written = write(stream, &bytes);
        self.afterword.iter().for_each(to_stderr);
        written.map(|_| self.exit_code)
    }
}

/// Returns false if a reader such as `head` has seen enough.
pub fn write(stream: &mut dyn Write, bytes: &[u8]) -> Result<bool> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(error!(Io, "cannot write the result: {cause}")),
    }
}

/// Unlike `eprintln!`, does not panic if stderr is closed.
pub fn to_stderr(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// An empty list is the truth about a run not yet written, and also what a typo gets.
pub fn note_if_absent(listed: &Run) {
    if listed.incarnation().is_none() {
        to_stderr(format_args!("note: there is no run {:?}", listed.name()));
    }
}

pub fn time(time: SystemTime) -> String {
    format!("{:.0}", Timestamp::try_from(time).unwrap_or_default())
}

/// Null if the server has not said.
pub fn timestamp(field: Option<prost_types::Timestamp>) -> Value {
    wire::system_time(field).ok().map(time).into()
}

/// The fields that say which generator is meant, followed by those of `more`.
pub fn about(id: Option<&GeneratorId>, more: Value) -> Value {
    let fields = match id.map(|id| &id.kind) {
        Some(GeneratorKind::Named(name)) => json!({ "name": name, "device": null, "node": null }),
        Some(GeneratorKind::Device(it)) => {
            json!({ "name": null, "device": it.local_name(), "node": it.node() })
        }
        None => json!({ "name": null, "device": null, "node": null }),
    };
    joined(fields, more)
}

/// One object's fields, followed by another's.
pub fn joined(mut fields: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut fields, more) {
        fields.extend(more);
    }
    fields
}

pub fn generator(info: &GeneratorInfo) -> Value {
    let fields = json!({
        "seed": info.seed.to_string(),
        "offset": info.offset.to_string(),
        "state_index": info.state_index,
        "state_count": info.state_count,
        "key_count": info.key_count.to_string(),
    });
    about(Some(&info.id), fields)
}

pub fn tables(fields: &Value) -> String {
    let (mut single, mut lists) = (Table::new(), Vec::new());
    for (name, value) in fields.as_object().into_iter().flatten() {
        match value {
            Value::Array(items) if items.is_empty() => {
                lists.push(format!("no {}\n", name.replace('_', " ")))
            }
            Value::Array(items) => lists.push(list(items)),
            _ if cell(value).is_empty() => {}
            _ => _ = single.add_row([name.replace('_', " "), cell(value)]),
        }
    }
    let single = (!single.is_empty()).then(|| draw(single));
    single.into_iter().chain(lists).collect::<Vec<_>>().join("\n")
}

/// One row on its own, for a command that prints rows as they come.
pub fn line(fields: &Value) -> String {
    let cells = fields.as_object().into_iter().flatten().map(|(_, value)| cell_or_dash(value));
    cells.collect::<Vec<_>>().join("  ") + "\n"
}

fn list(items: &[Value]) -> String {
    if !items[0].is_object() {
        return items.iter().map(|item| cell(item) + "\n").collect();
    }
    let (columns, mut table) = (columns(items), Table::new());
    table.set_header(columns.iter().map(|name| name.replace('_', " ").to_uppercase()));
    for item in items {
        table.add_row(columns.iter().map(|&name| cell_or_dash(&item[name])));
    }
    draw(table)
}

/// The fields that any of the rows has filled in.
pub fn columns(rows: &[Value]) -> Vec<&String> {
    let is_filled = |&name: &&String| rows.iter().any(|row| !cell(&row[name]).is_empty());
    rows.first()
        .and_then(Value::as_object)
        .into_iter()
        .flat_map(Map::keys)
        .filter(is_filled)
        .collect()
}

/// A dash keeps the columns countable for awk.
fn cell_or_dash(value: &Value) -> String {
    Some(cell(value)).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".to_owned())
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => visible(text),
        other => other.to_string(),
    }
}

/// Escapes what would break a line or turn it around, or cannot be seen.
pub fn visible(text: &str) -> String {
    use GeneralCategory::{Control, Format, LineSeparator, ParagraphSeparator};
    let shown = |it: char| match it.general_category() {
        Control | Format | LineSeparator | ParagraphSeparator => it.escape_default().to_string(),
        _ => it.to_string(),
    };
    text.chars().map(shown).collect()
}

fn draw(mut table: Table) -> String {
    table.load_style(presets::NOTHING);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}
