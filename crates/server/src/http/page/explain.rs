//! The panel that explains a reported row, or a request that someone describes.

use std::{collections::BTreeMap, str::FromStr};

use axum::http::StatusCode;
use maud::{Markup, html};
use rbacd_analysis::{
    BadToken, Explained, Explanation, HeaderLines, Question, RulePlace, StepOutcome, Token, Verdict, text::listed,
};
use rbacd_evidence::{Decided, Retraced};
use rbacd_policy::{Decision, Name, Request, Via};

use super::{
    address::{Address, Param},
    decisions::{caller, explained, outcome_badge, request},
    widgets::{badge, key, notice, rule_link, workload_link},
};
use crate::{error::ApiError, view::View};

/// The value of `Param::Explain` that opens the form. Any other is a row.
pub const FORM: &str = "form";
const MAX_PODS: usize = 3;

/// Opens the form over the view at `address`, filled in with `request`.
pub fn link(address: &Address, workload: &Name, via: Option<&Via>, request: &Request) -> Address {
    let (plain, http) = (Request::to_port(request.port), request.http.as_ref());
    let headers = http.map(|http| Vec::from_iter(http.headers.iter().map(|(name, value)| format!("{name}: {value}"))));
    let fields = [
        (Param::From, request.principal.clone()),
        (Param::SourceIp, (request.source_ip != plain.source_ip).then(|| request.source_ip.to_string())),
        (
            Param::DestinationIp,
            (request.destination_ip != plain.destination_ip).then(|| request.destination_ip.to_string()),
        ),
        (Param::Via, via.map(Via::to_string)),
        (Param::Sni, Some(request.sni.clone())),
        (Param::Method, http.map(|http| http.method.clone())),
        (Param::Path, http.map(|http| http.path.clone())),
        (Param::Host, http.map(|http| http.host.clone())),
        (Param::Headers, headers.map(|lines| lines.join("\n"))),
        (Param::Claims, http.and_then(|http| serde_json::to_string(http.claims.as_ref()?).ok())),
    ];
    filled(address, workload, request.port, fields)
}

fn filled(
    address: &Address,
    to: &Name,
    port: u16,
    fields: impl IntoIterator<Item = (Param, Option<String>)>,
) -> Address {
    let opened = address.closed().with(Param::Explain, FORM).with(Param::To, to).with(Param::Port, port);
    fields.into_iter().fold(opened, |address, (param, value)| address.with(param, value.unwrap_or_default()))
}

/// Nothing unless the address opens it. The answer is a part of its own, which follows the policies.
pub fn panel(address: &Address) -> Markup {
    let asked = address.keeping(|param| param >= Param::Explain);
    let row = explained(address);
    html! {
        @if address.get(Param::Explain).is_some() {
            aside #panel tabindex="-1" aria-label="Explanation" {
                div.title {
                    h2 { (if row.is_some() { "Why the proxy decided so" } else { "Explain a request" }) }
                    a #close .button href=(address.closed()) aria-label="Close" { "✕" }
                }
                @if let Some(row) = &row { (reported(row)) }
                @if row.is_some() || address.get(Param::Port).is_some() {
                    div.answer data-key=(key(&asked)) data-source={ "page/answer" (asked) } aria-live="polite" {}
                }
                @match &row {
                    Some(row) => { p { a #vary href=(variation(address, row)) { "Try a variation of this request" } } }
                    None => { (form(address)) }
                }
            }
        }
    }
}

fn reported(row: &Decided) -> Markup {
    html! {
        p.asked { (outcome_badge(row.outcome)) " " (request(&row.call)) }
        p.asked { "from " (caller(&row.call)) " to " (workload_link(&row.owner)) ":" (row.call.port) }
    }
}

fn variation(address: &Address, row: &Decided) -> Address {
    let fields = [
        (Param::From, row.call.caller.clone()),
        (Param::SourceIp, row.call.source_ip.map(|address| address.to_string())),
        (Param::Method, row.call.method.clone()),
        (Param::Path, row.call.path.clone()),
        (Param::Host, row.host.clone()),
    ];
    filled(address, &row.workload, row.call.port, fields)
}

fn form(address: &Address) -> Markup {
    let field = |param: Param, label: &str, hint: &str, is_long: bool| {
        let is_required = matches!(param, Param::To | Param::Port);
        html! {
            label.long[is_long] {
                (label) input name=(param.name()) value=[address.get(param)] placeholder=(hint) required[is_required];
            }
        }
    };
    let lines = |param: Param, label: &str, hint: &str| {
        html! {
            label.whole {
                (label) textarea name=(param.name()) rows="2" placeholder=(hint) { (address.get(param).unwrap_or_default()) }
            }
        }
    };
    html! {
        form #explain spellcheck="false" autocapitalize="off" {
            (address.closed().with(Param::Explain, FORM).hidden_fields())
            (field(Param::To, "To workload", "namespace/name", true))
            (field(Param::Port, "Port", "8080", false))
            (field(Param::From, "From", "Workload or principal; empty is plaintext", true))
            (field(Param::SourceIp, "Source address", "", false))
            (field(Param::Method, "Method", "Empty for TCP", false))
            (field(Param::Path, "Path", "", true))
            details.whole open[[Param::Headers, Param::Claims, Param::Via].iter().any(|it| address.get(*it).is_some())] {
                summary { "Host, headers and token" }
                (field(Param::Host, "Host", "", true))
                (lines(Param::Headers, "Headers, one on each line. They become part of the link", "x-tenant: blue"))
                (lines(Param::Claims, "Claims of a well-signed token", r#"{"iss": "issuer", "sub": "subject"}"#))
                (field(Param::Sni, "Server name (SNI)", "", true))
                (field(Param::DestinationIp, "Destination address", "", true))
                (field(Param::Via, "Way past a waypoint", "service/NAME, address or direct", true))
            }
            button.primary { "Explain" }
        }
    }
}

pub async fn answer(view: &View, address: &Address) -> Markup {
    let answer = match explained(address) {
        Some(row) => view.explain_decision(row).await.map(|it| retraced(&it)),
        None => ask(view, address).await,
    };
    answer.unwrap_or_else(|ApiError(_, reason)| notice("bad", reason))
}

async fn ask(view: &View, address: &Address) -> Result<Markup, ApiError> {
    let mut question = question(address)?;
    question.labels = view.described(&question.workload).map(|workload| workload.labels);
    Ok(match view.explain(question).await? {
        Explained::One(group) => explanation(&group.explanation),
        Explained::Several { reason, groups, .. } => html! {
            (notice("warn", reason))
            @for group in &groups {
                h3 {
                    @if !group.callers.is_empty() { "from " (listed(&group.callers, MAX_PODS, ", ")) " " }
                    @if !group.pods.is_empty() { "to " (listed(&group.pods, MAX_PODS, ", ")) }
                }
                (explanation(&group.explanation))
            }
        },
    })
}

fn question(address: &Address) -> Result<Question, ApiError> {
    const WORKLOAD: &str = "Write the workload as namespace/name, such as shop/orders.";
    const PORT: &str = "The port must be a number from 1 to 65535.";
    let text = |param| address.get(param).map(str::to_owned);
    let mut headers = BTreeMap::<String, Vec<String>>::new();
    for line in address.get(Param::Headers).unwrap_or_default().lines().filter(|line| !line.trim().is_empty()) {
        let (name, value) = line.split_once(':').ok_or_else(|| refusal("Write each header as name: value."))?;
        headers.entry(name.trim().to_owned()).or_default().push(value.trim().to_owned());
    }
    let token = |claims: &str| {
        match claims {
        "expired" => Ok(Token::Bad(BadToken::Expired)),
        "invalid" => Ok(Token::Bad(BadToken::Invalid)),
        _ => serde_json::from_str(claims).map(Token::WellSigned).map_err(|_| {
            refusal(r#"Write the claims as JSON, such as {"iss": "issuer", "sub": "subject"}, or write expired or invalid."#)
        }),
    }
    };
    Ok(Question {
        workload: parsed(address, Param::To, WORKLOAD)?.ok_or_else(|| refusal(WORKLOAD))?,
        labels: None,
        port: parsed(address, Param::Port, PORT)?.ok_or_else(|| refusal(PORT))?,
        via: parsed(address, Param::Via, "Write the way as service/NAME, address or direct.")?,
        method: text(Param::Method),
        path: text(Param::Path),
        host: text(Param::Host),
        headers: headers.into_iter().map(|(name, values)| (name, HeaderLines::Repeated(values))).collect(),
        from: text(Param::From),
        source_ip: parsed(address, Param::SourceIp, "Write the source as an IP address, such as 10.0.0.7.")?,
        destination_ip: parsed(
            address,
            Param::DestinationIp,
            "Write the destination as an IP address, such as 10.0.0.7.",
        )?,
        sni: text(Param::Sni),
        jwt: address.get(Param::Claims).map(token).transpose()?,
    })
}

fn parsed<T: FromStr>(address: &Address, param: Param, remedy: &str) -> Result<Option<T>, ApiError> {
    address.get(param).map(|text| text.parse().map_err(|_| refusal(remedy))).transpose()
}

fn refusal(remedy: &str) -> ApiError {
    ApiError(StatusCode::BAD_REQUEST, remedy.to_owned())
}

fn retraced(answer: &Retraced) -> Markup {
    html! {
        @if answer.outdated { (notice("warn", "The policies have changed since. The present ones would not decide it so.")) }
        (explanation(&answer.explanation))
        @for hanging in &answer.hangs_on {
            p { (place(&hanging.rule)) " reads what the report does not keep: " (hanging.unknown.join(", ")) }
        }
    }
}

fn explanation(answer: &Explanation) -> Markup {
    let (stages, dry_run) = (&answer.verdict.stages, answer.dry_run.as_ref());
    html! {
        (verdict(&answer.verdict))
        @if let (Some(hop), Some(via)) = (&answer.waypoint, &answer.via) {
            p { "The call is to " (via) ", and goes through the waypoint " (hop.name) " to port " (hop.workload_port) "." }
        }
        @if stages.len() > 1 {
            ol.steps {
                @for step in stages {
                    @let tone = match step.outcome { StepOutcome::Pass => "good", StepOutcome::Ask => "info", StepOutcome::Refuse => "bad" };
                    li class=(tone) {
                        b { (format!("{:?}", step.stage).to_lowercase()) }
                        span { (step.detail) @if let Some(rule) = &step.rule { ": " (place(rule)) } }
                    }
                }
            }
        }
        @if let Some(dry_run) = dry_run.filter(|it| (it.decision, &it.rule) != (answer.verdict.decision, &answer.verdict.rule)) {
            div.dry-run { h3 { "With dry runs enforced" } (verdict(dry_run)) }
        }
        @if let Some(gap) = &answer.unprotected { (notice("bad", format!("Unprotected: {}; {}", gap.cause, gap.remedy))) }
        @for found in &answer.diagnostics { (notice("bad", found.to_string())) }
        @for note in &answer.notes { p.note { (note) } }
    }
}

fn verdict(verdict: &Verdict) -> Markup {
    let tone = match verdict.decision {
        Decision::Allow => "good",
        Decision::External => "info",
        _ => "bad",
    };
    html! {
        p.verdict {
            (badge(tone, verdict.decision.to_string())) " " (verdict.reason)
            @if let Some(rule) = &verdict.rule { ": " (place(rule)) }
        }
        @if let Some(nearest) = &verdict.nearest {
            p { "Nearest is " (place(&nearest.rule)) @if nearest.invalid { ", which is invalid" } }
            ul {
                @for miss in &nearest.failed {
                    li {
                        code { (miss.field) } " must " @if miss.negated { "not " } "fit " code { (miss.expected.join(" or ")) }
                        ", and the request has " code { (miss.actual.as_deref().unwrap_or("none")) }
                        @if let Some(hint) = &miss.hint { "; " (hint) }
                    }
                }
            }
        }
        @if let Some(missed) = &verdict.unselected {
            p { (place(&missed.rule)) " would admit it, but selects " code { (missed.expected) } }
        }
    }
}

fn place(rule: &RulePlace) -> Markup {
    rule.policy.parse::<Name>().map_or_else(|_| html! { (rule.name) }, |policy| rule_link(&policy, rule.index))
}
