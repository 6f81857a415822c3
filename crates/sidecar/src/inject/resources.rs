//! The requests and limits of the injected containers.

use anyhow::{Context, Result, bail};
use serde_json::Value;

const DECIMAL_SUFFIXES: [(&str, i32); 9] =
    [("n", -9), ("u", -6), ("m", -3), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];
const BINARY_SUFFIXES: [(&str, i32); 6] = [("Ki", 10), ("Mi", 20), ("Gi", 30), ("Ti", 40), ("Pi", 50), ("Ei", 60)];

/// Kubernetes quantities.
#[derive(Clone, Debug)]
pub struct Resources {
    pub cpu_request: String,
    pub memory_request: String,
    pub cpu_limit: String,
    pub memory_limit: String,
}

impl Resources {
    /// These defaults, as a Pod's annotations change them.
    pub(super) fn adjusted(&self, annotations: &Value) -> Result<Self> {
        let (cpu_request, cpu_limit) = request_and_limit(annotations, "proxyCPU", &self.cpu_request, &self.cpu_limit)?;
        let (memory_request, memory_limit) =
            request_and_limit(annotations, "proxyMemory", &self.memory_request, &self.memory_limit)?;
        Ok(Self { cpu_request, memory_request, cpu_limit, memory_limit })
    }
}

/// Kubernetes refuses a request above its limit, so a default gives way to what the Pod asks for.
fn request_and_limit(annotations: &Value, name: &str, request: &str, limit: &str) -> Result<(String, String)> {
    let (request_key, limit_key) = (format!("sidecar.istio.io/{name}"), format!("sidecar.istio.io/{name}Limit"));
    let (own_request, own_limit) = (annotated(annotations, &request_key)?, annotated(annotations, &limit_key)?);
    let (request, limit) = (own_request.unwrap_or(request), own_limit.unwrap_or(limit));
    let (request, limit) = match (own_request, own_limit, amount(request).zip(amount(limit))) {
        (Some(_), Some(_), Some((least, most))) if least > most => {
            bail!("annotation {request_key} is above {limit_key}; lower the one, or raise or remove the other")
        }
        // Amounts that differ by less than a float can tell count as equal.
        (_, None, Some((least, most))) if least >= most => (request, request),
        (None, Some(_), Some((least, most))) if least >= most => (limit, limit),
        _ => (request, limit),
    };
    Ok((request.to_owned(), limit.to_owned()))
}

fn annotated<'a>(annotations: &'a Value, key: &str) -> Result<Option<&'a str>> {
    let Some(text) = annotations[key].as_str().map(str::trim).filter(|text| !text.is_empty()) else { return Ok(None) };
    amount(text).with_context(|| {
        let text: String = text.chars().take(64).collect();
        format!("annotation {key}: {text:?} is not a quantity such as 500m, 2 or 256Mi")
    })?;
    Ok(Some(text))
}

/// Rounded once, so that two quantities never change places. `None` for what is negative or no quantity.
fn amount(quantity: &str) -> Option<f64> {
    let split = |(suffix, power): &(&str, i32)| Some((quantity.strip_suffix(suffix)?, *power));
    let scaled = |number: &str, power: i32| format!("{number}e{power}").parse::<f64>().ok();
    let amount = if let Some((number, power)) = BINARY_SUFFIXES.iter().find_map(split) {
        scaled(number, 0)? * 2f64.powi(power)
    } else if let Some((number, power)) = DECIMAL_SUFFIXES.iter().find_map(split) {
        scaled(number, power)?
    } else {
        quantity.parse().ok()?
    };
    (amount.is_finite() && amount >= 0.0).then_some(amount)
}
