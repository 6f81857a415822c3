//! What several views are made of.

use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use maud::{Markup, Render, html};
use rbacd_policy::Name;

use super::address::{Address, Param};
use crate::view::Window;

/// Tells the script which element of a new answer is one that it already shows.
pub fn key(identity: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    hasher.finish()
}

pub fn badge(tone: &str, text: impl Render) -> Markup {
    html! { span class={ "badge " (tone) } { (text) } }
}

pub fn notice(tone: &str, text: impl Render) -> Markup {
    html! { p class={ "notice " (tone) } { (text) } }
}

pub fn name(name: &Name) -> Markup {
    html! { span.quiet { (&*name.namespace) "/" } wbr; (&*name.name) }
}

pub fn workload_link(workload: &Name) -> Markup {
    html! { a.name href=(Address::of(Param::Workload, workload)) { (name(workload)) } }
}

pub fn policy_link(policy: &Name) -> Markup {
    html! { a.name href=(Address::of(Param::Policy, policy)) { (name(policy)) } }
}

pub fn rule_link(policy: &Name, index: impl Render) -> Markup {
    html! { (policy_link(policy)) span.quiet { ", rule\u{a0}" (index) } }
}

/// By the server's clock, which also set `time`.
pub fn age(time: Timestamp) -> Markup {
    let seconds = Timestamp::now().duration_since(time).as_secs().max(0);
    let units = [(86_400, "d"), (3_600, "h"), (60, "m")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, "s"));
    html! { time title=(time) { (seconds / size) (unit) } }
}

pub fn card(id: &str, title: &str, controls: Markup, body: Markup) -> Markup {
    html! { section.card id=(id) { div.title { h2 { (title) } (controls) } (body) } }
}

/// A list of the view at `address`. The script keeps its rows in place while someone is at them.
pub fn table(address: &Address, columns: &[&str], rows: impl IntoIterator<Item = Markup>, if_empty: &str) -> Markup {
    let rows = Vec::from_iter(rows);
    html! {
        @if rows.is_empty() { p.empty { (if_empty) } } @else {
            table {
                thead { tr { @for column in columns { th { (column) } } } }
                tbody data-key=(key(address.closed())) { @for row in &rows { (row) } }
            }
        }
    }
}

/// `has_more` if the list goes on past `window.total`.
pub fn pager(address: &Address, list: Param, window: Window, has_more: bool) -> Markup {
    let Window { offset, size, total } = window;
    let turn = |label: &str, sign: &str, to: Option<usize>| {
        html! { a.button aria-label=(label) href=[to.map(|to| address.with(list, to))] { (sign) } }
    };
    html! {
        @if total > size {
            nav.pages {
                span.quiet { (offset + 1) "–" (total.min(offset + size)) " of " (total) @if has_more { "+" } }
                (turn("Previous", "‹", (offset > 0).then(|| offset.saturating_sub(size))))
                (turn("Next", "›", Some(offset + size).filter(|next| *next < total)))
            }
        }
    }
}
