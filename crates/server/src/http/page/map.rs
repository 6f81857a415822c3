//! The picture of who may call whom.

use maud::{Markup, html};

use super::{
    address::Address,
    layout::{Layout, NODE_HEIGHT},
};

const FULL_WIDTH: f32 = 1_200.0;
const MIN_GAP: f32 = 46.0;
const MAX_GAP: f32 = 110.0;
/// Lines that lead back bulge past the outer columns.
const MARGIN: f32 = 10.0;
const MAX_CHARACTERS: usize = 30;
/// A caller of more than this, such as a scraper, would hide the other lines.
const MANY_CALLEES: usize = 10;

pub struct Node {
    pub label: String,
    pub detail: String,
    pub class: &'static str,
    pub link: Option<Address>,
}

pub struct Line {
    pub from: usize,
    pub to: usize,
    pub title: String,
    pub is_conditional: bool,
    pub traffic: Traffic,
    pub link: Option<Address>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    Unseen,
    /// On this line, or on another that the same rule admits.
    Shared,
    Seen,
}

pub fn draw(nodes: &[Node], lines: &[Line]) -> Markup {
    let layout = Layout::new(nodes.len(), &Vec::from_iter(lines.iter().map(|line| (line.from, line.to))));
    let spans = spans(nodes, &layout);
    let (width, height) = (spans.last().map_or(0.0, |(_, right)| *right) + MARGIN, layout.height);
    // A picture shrinks a little to fit, and scrolls if that is not enough.
    let size = if width < 0.4 * FULL_WIDTH {
        "small"
    } else if width < 1.25 * FULL_WIDTH {
        "medium"
    } else {
        "large"
    };
    html! {
        div.map {
            svg class=(size) viewBox={ "0 0 " (width) " " (height) } width=(width) role="group" aria-label="Who may call whom" {
                @for line in lines {
                    @let is_faint = lines.iter().filter(|other| other.from == line.from).count() > MANY_CALLEES;
                    @let (path, tip) = route(&layout, &spans, line);
                    a.line.conditional[line.is_conditional].faint[is_faint]
                        .used[line.traffic == Traffic::Seen].shared[line.traffic == Traffic::Shared] href=[&line.link]
                        tabindex="-1" data-key={ (nodes[line.from].label) ">" (nodes[line.to].label) }
                        data-nodes={ (line.from) " " (line.to) } {
                        title { (line.title) }
                        path.reach d=(path) {} path.stroke d=(path) {} path.tip d=(tip) {}
                    }
                }
                @for (index, node) in nodes.iter().enumerate() {
                    @let column = layout.columns[index];
                    @let ((x, right), y) = (spans[column], (layout.middle(index, column) - NODE_HEIGHT / 2.0).round());
                    a class={ "node " (node.class) } href=[&node.link] data-key=(node.label) data-nodes=(index) {
                        title { (node.label) ": " (node.detail) }
                        rect x=(x) y=(y) width=(right - x) height=(NODE_HEIGHT) rx="7" {}
                        text x=(x + 9.0) y=(y + 16.0) { (cut(&node.label)) }
                        text.detail x=(x + 9.0) y=(y + 30.0) { (cut(&node.detail)) }
                    }
                }
            }
        }
    }
}

/// The left and right side of each column, which is as wide as its longest text is likely to be.
fn spans(nodes: &[Node], layout: &Layout) -> Vec<(f32, f32)> {
    let mut widths = vec![0.0_f32; layout.columns.iter().max().map_or(0, |last| last + 1)];
    let length = |text: &str| text.chars().count().min(MAX_CHARACTERS) as f32;
    for (node, &column) in nodes.iter().zip(&layout.columns) {
        widths[column] = widths[column].max(20.0 + 6.7 * length(&node.label)).max(20.0 + 5.4 * length(&node.detail));
    }
    let gap = ((FULL_WIDTH - widths.iter().sum::<f32>()) / widths.len() as f32).clamp(MIN_GAP, MAX_GAP);
    let (mut spans, mut left) = (Vec::new(), MARGIN);
    for width in widths {
        spans.push((left.round(), (left + width).round()));
        left += width + gap;
    }
    spans
}

/// The line, and its arrowhead.
fn route(layout: &Layout, spans: &[(f32, f32)], line: &Line) -> (String, String) {
    let (first, last) = (layout.columns[line.from], layout.columns[line.to]);
    let (mut x, mut y) = (spans[first].1, layout.middle(line.from, first));
    let mut path = format!("M{x} {y:.0}");
    for column in (first + 1..last).chain([last]) {
        let (left, right) = spans[column];
        let middle = layout.middle(if column == last { line.to } else { line.from }, column);
        let bend = ((left - x) / 2.0).max(MIN_GAP / 2.0);
        path += &format!("C{} {y:.0} {} {middle:.0} {left} {middle:.0}", x + bend, left - bend);
        (x, y) = (left, middle);
        if column != last {
            x = right;
            path += &format!("H{x}");
        }
    }
    (path, format!("M{x} {y:.0}l-7 -4v8z"))
}

/// Names differ most at their ends.
fn cut(text: &str) -> String {
    let (characters, half) = (Vec::from_iter(text.chars()), MAX_CHARACTERS / 2);
    if characters.len() <= MAX_CHARACTERS {
        return text.to_owned();
    }
    characters[..half - 1].iter().chain(&['…']).chain(&characters[characters.len() - half..]).collect()
}
