//! The table that every benchmark ends with.

use comfy_table::{Table, presets::ASCII_MARKDOWN};

pub struct Row {
    pub measure: String,
    pub result: String,
    /// Empty if there is none.
    pub goal: String,
}

pub fn table(rows: &[Row]) -> String {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(["Measure", "Result", "Goal"]);
    table.add_rows(rows.iter().map(|row| [&row.measure, &row.result, &row.goal]));
    table.to_string()
}
