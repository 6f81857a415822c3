//! Every route, with what it is asked and what it answers.

use std::{marker::PhantomData, net::IpAddr};

use rbacd_analysis::{CallerList, Explained, Question};
use rbacd_evidence::{Decided, Evidence, Impact, Retraced, Selection, Suggestion};
use rbacd_policy::Name;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;

use crate::{
    CallersQuestion, ComparisonQuestion, DecisionFilter, DecisionList, DiffAnswer, DiffQuestion, DryRunQuestion,
    Gathered, HistoryAnswer, HistoryQuestion, NameQuestion, NoQuestion, OwnCounts, OwnProxies, OwnProxiesQuestion,
    OwnRanges, ProxyFilter, ProxyList, Refusals, RevisionComparison, RollbackPlan, RolloutAnswer, RolloutQuestion,
    Sender, SuggestQuestion, SyncFilter, SyncStatus, UnusedAnswer, UnusedQuestion, ValidateQuestion, Validation,
    Versions,
};

pub const PROXIES: Route<ProxyFilter, ProxyList> = route(Method::GET, "/v1/proxies");
pub const SYNCZ: Route<SyncFilter, Vec<SyncStatus>> = route(Method::GET, "/debug/syncz");
pub const ROLLOUT: Route<RolloutQuestion, RolloutAnswer> = route(Method::POST, "/v1/rollout");
pub const EXPLAIN: Route<Question, Explained> = route(Method::POST, "/v1/explain");
pub const WHO_CAN: Route<CallersQuestion, CallerList> = route(Method::GET, "/v1/who-can");
pub const VALIDATE: Route<ValidateQuestion, Validation> = route(Method::GET, "/v1/validate");
pub const DIFF: Route<DiffQuestion, DiffAnswer> = route(Method::POST, "/v1/diff");
pub const WORKLOAD_NAME: Route<NameQuestion, Name> = route(Method::GET, "/v1/workload-name");
pub const DECISIONS: Route<DecisionFilter, Gathered<DecisionList>> = route(Method::GET, "/v1/decisions");
pub const EXPLAIN_DECISION: Route<Decided, Retraced> = route(Method::POST, "/v1/explain-decision");
pub const DRY_RUN: Route<DryRunQuestion, Gathered<Impact>> = route(Method::GET, "/v1/dry-run");
pub const SUGGEST: Route<SuggestQuestion, Gathered<Suggestion>> = route(Method::GET, "/v1/suggest");
pub const UNUSED: Route<UnusedQuestion, Gathered<UnusedAnswer>> = route(Method::GET, "/v1/unused");
pub const HISTORY: Route<HistoryQuestion, HistoryAnswer> = route(Method::GET, "/v1/history");
pub const HISTORY_DIFF: Route<ComparisonQuestion, RevisionComparison> = route(Method::GET, "/v1/history-diff");
pub const ROLLBACK_PLAN: Route<HistoryQuestion, RollbackPlan> = route(Method::GET, "/v1/rollback-plan");
pub const VERSIONS: Route<NoQuestion, Versions> = route(Method::GET, "/v1/versions");
pub const OWN_PROXIES: Route<OwnProxiesQuestion, OwnProxies> = route(Method::POST, "/internal/v1/proxies");
pub const OWN_EVIDENCE: Route<Selection, Evidence> = route(Method::POST, "/internal/v1/evidence");
/// Takes the namespace whose policies are asked about, if it is only one.
pub const OWN_COUNTS: Route<Option<String>, OwnCounts> = route(Method::POST, "/internal/v1/counts");
/// Answers for each proxy whether it is connected to the replica.
pub const OWN_SENDERS: Route<Vec<Sender>, Vec<bool>> = route(Method::POST, "/internal/v1/senders");
pub const OWN_RANGES: Route<Vec<IpAddr>, OwnRanges> = route(Method::POST, "/internal/v1/ranges");
/// Answers whether the replica has their sender.
pub const REFUSED_STREAMS: Route<Refusals, bool> = route(Method::POST, "/internal/v1/refused-streams");

pub const READY: &str = "/ready";
pub const METRICS: &str = "/metrics";
/// A POST here has the aggregated API registered. It tells the caller nothing, so it needs no credential.
pub const REGISTRATION: &str = "/v1/aggregated-api";
pub const DISCOVERY: &str = "/apis/status.rbacd.io/v1";
/// The routes follow this. The API server sets no time limit on a subresource named `proxy`.
pub const AGGREGATED_PREFIX: &str = "/apis/status.rbacd.io/v1/servers/rbacd/proxy";

pub struct Route<Question, Answer> {
    pub method: Method,
    pub path: &'static str,
    types: PhantomData<fn(Question) -> Answer>,
}

const fn route<Q, A>(method: Method, path: &'static str) -> Route<Q, A> {
    Route { method, path, types: PhantomData }
}

impl<Q: Serialize, A> Route<Q, A> {
    pub fn put(&self, question: &Q, request: RequestBuilder) -> RequestBuilder {
        if self.method == Method::GET { request.query(question) } else { request.json(question) }
    }
}
