//! Prints who may call whom, one workload at a time.

use anyhow::Result;
use csv::{QuoteStyle, WriterBuilder};
use rbacd_audit::Call;

use crate::output::{self, escape, table};

const COLUMNS: [&str; 9] =
    ["workload", "workloadKind", "ports", "caller", "callerKind", "decision", "partial", "reason", "example"];

pub fn text(workloads: impl Iterator<Item = Vec<Call>>) -> Result<()> {
    let row = |call: Call| {
        let caller = match &*call.caller_kind {
            "identity" => format!("identities like {}", call.caller),
            _ if call.caller.is_empty() => call.caller_kind,
            _ => call.caller,
        };
        let decision = format!("{}{}", call.decision, if call.partial { " (some Pods)" } else { "" });
        [call.workload.to_string(), call.ports, caller, decision, call.reason]
    };
    output::print(table(["WORKLOAD", "PORTS", "CALLER", "DECISION", "BECAUSE"], workloads.flatten().map(row)))
}

/// A line for each call, so that two exports can be compared.
pub fn json(workloads: impl Iterator<Item = Vec<Call>>) -> Result<()> {
    output::print("{\"calls\": [")?;
    let mut separator = "\n";
    for calls in workloads.filter(|calls| !calls.is_empty()) {
        let lines: Vec<String> = calls.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
        output::print(format_args!("{separator}{}", lines.join(",\n")))?;
        separator = ",\n";
    }
    output::print("\n]}\n")
}

pub fn csv(workloads: impl Iterator<Item = Vec<Call>>) -> Result<()> {
    output::print(records([COLUMNS.map(str::to_owned)])?)?;
    for calls in workloads {
        output::print(records(calls.into_iter().map(cells))?)?;
    }
    Ok(())
}

fn cells(call: Call) -> [String; COLUMNS.len()] {
    let Call { workload, workload_kind, ports, caller, caller_kind, decision, partial, reason, example } = call;
    let (workload, decision, partial) = (workload.to_string(), decision.to_string(), partial.to_string());
    [workload, workload_kind, ports, caller, caller_kind, decision, partial, reason, example]
}

fn records(rows: impl IntoIterator<Item = [String; COLUMNS.len()]>) -> Result<String> {
    let mut bytes = Vec::new();
    let mut writer = WriterBuilder::new().quote_style(QuoteStyle::Always).from_writer(&mut bytes);
    for row in rows {
        writer.write_record(row.map(|cell| inert(&cell)))?;
    }
    writer.flush()?;
    drop(writer);
    Ok(String::from_utf8(bytes)?)
}

/// Puts an apostrophe before what a spreadsheet would run as a formula. In many locales a semicolon starts a cell too.
fn inert(cell: &str) -> String {
    let guard = |part: &str| {
        let start = part.trim_start_matches([' ', '"']);
        let is_formula = start.starts_with(['=', '+', '-', '@', '\t', '\r', '\n', '＝', '＋', '－', '＠']);
        format!("{}{}", if is_formula { "'" } else { "" }, escape(part))
    };
    cell.split_inclusive(';').map(guard).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_is_a_formula() {
        for (cell, expected) in [
            ("=1+1", "'=1+1"),
            ("+1", "'+1"),
            ("--port 80", "'--port 80"),
            ("@SUM(A1)", "'@SUM(A1)"),
            ("\t=1", "'\\t=1"),
            ("\r=1", "'\\r=1"),
            (" =1", "' =1"),
            ("a;=1;\"@b", "a;'=1;'\"@b"),
            ("a\n=1", "a\\n=1"),
            ("shop/orders-v2; a=b", "shop/orders-v2; a=b"),
        ] {
            assert_eq!(inert(cell), expected);
        }
    }
}
