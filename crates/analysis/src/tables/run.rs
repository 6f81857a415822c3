//! Runs tables against a catalog, and finds the rules that they leave untried.

use std::{
    collections::{HashMap, HashSet},
    ptr,
    sync::Arc,
};

use rbacd_policy::{
    Action, AuthorizationPolicy, Catalog, Code, Decision, Diagnostic, DryRun, Evaluation, Labels, Name, Profile,
    Protocol, StageKind, StageOutcome, Via,
};
use serde::Serialize;

use super::{Table, Test};
use crate::{
    Explanation, Question, QuestionError, RulePlace, Unguarded,
    explain::{Scene, notes_on_port, service_port_mixup, ways},
    pods::cases,
    selector::doubt_about_injection,
};

#[derive(Debug, Default, Serialize)]
pub struct TestReport {
    pub tests: Vec<TestResult>,
    /// The number of rules in all policies.
    pub rules: usize,
    /// The rules that match no test's request.
    pub uncovered: Vec<RulePlace>,
    /// Tests that could not be run.
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Debug, Serialize)]
pub struct TestResult {
    pub name: String,
    pub file: Arc<str>,
    pub line: Option<u32>,
    pub passed: bool,
    pub expected: Decision,
    pub actual: Decision,
    pub enforcer: &'static str,
    /// The route on which `actual` was decided, if the workload has a waypoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    pub unprotected: Option<Unguarded>,
    /// That the port is unprotected, and why real traffic may fare otherwise.
    pub notes: Vec<String>,
    /// Istio's decision, where it is more open and `--verdicts` was not given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub istio: Option<Decision>,
    /// Only for a failure.
    pub explanation: Option<Box<Explanation>>,
}

pub fn run_tables(catalog: &Catalog, tables: &[Table], dry_run: DryRun) -> TestReport {
    let has_owned_pods = catalog.workloads().any(|workload| workload.owner_name() != workload.name);
    let mut runner = Runner { catalog, dry_run, has_owned_pods, routes: HashMap::new(), covered: HashSet::new() };
    let mut report = TestReport::default();
    for (file, test) in tables.iter().flat_map(|table| table.tests.iter().map(|test| (&table.file, test))) {
        match runner.run(file, test) {
            Ok(result) => report.tests.push(result),
            Err(QuestionError { message, remedy }) => {
                let fault = Diagnostic::error(Code::InvalidTest, message, remedy);
                report.diagnostics.push(fault.in_file(Some(file.clone())).at(test.position));
            }
        }
    }
    for policy in catalog.policies() {
        report.rules += policy.rules.len();
        let untried = (0..policy.rules.len()).filter(|index| !runner.covered.contains(&rule_id(policy, *index)));
        report.uncovered.extend(untried.map(|index| RulePlace::new(policy, index)));
    }
    report
}

type Routes = Vec<(Via, Profile)>;
type RuleId = (*const AuthorizationPolicy, usize);

fn rule_id(policy: &AuthorizationPolicy, index: usize) -> RuleId {
    (ptr::from_ref(policy), index)
}

struct Runner<'a> {
    catalog: &'a Catalog,
    dry_run: DryRun,
    /// Manifests seldom have any, which spares each test the search for them.
    has_owned_pods: bool,
    routes: HashMap<(Name, &'a Option<Labels>), Routes>,
    covered: HashSet<RuleId>,
}

impl<'a> Runner<'a> {
    /// Of an owner, every Pod must pass.
    fn run(&mut self, file: &Arc<str>, test: &'a Test) -> Result<TestResult, QuestionError> {
        if !self.has_owned_pods {
            return self.run_one(file, test, &test.question);
        }
        let cases = cases(self.catalog, &test.question)?;
        let mut shown = self.run_one(file, test, &cases[0].question)?;
        for case in &cases[1..] {
            let next = self.run_one(file, test, &case.question)?;
            // A failure comes first, and then a pass with a doubt.
            if (next.passed, next.notes.is_empty()) < (shown.passed, shown.notes.is_empty()) {
                shown = next;
            }
        }
        Ok(shown)
    }

    fn run_one(&mut self, file: &Arc<str>, test: &'a Test, question: &Question) -> Result<TestResult, QuestionError> {
        let catalog = self.catalog;
        let target = &question.target(catalog)?;
        let key = (question.workload.clone(), &test.question.labels);
        // A pass would vouch for traffic that was not modelled.
        let not_known = |reason: &str| QuestionError {
            message: format!("the decision on {} is not known: {reason}", target.name),
            remedy: "add what is missing to the input, or test another workload".to_owned(),
        };
        let is_new_manifest = question.labels.is_none() && !self.routes.contains_key(&key);
        if is_new_manifest && let Some(reason) = doubt_about_injection(catalog, target) {
            return Err(not_known(&reason));
        }
        let routes = &*self.routes.entry(key).or_insert_with(|| catalog.routes(target));
        let ways = ways(catalog, question, target, routes)?;
        let mut scene = Scene::new(catalog, question, target, ways[0])?;
        // What is expected to be refused must be so on each of the caller's ways.
        for way in &ways[1..] {
            let (other, expected) = (Scene::new(catalog, question, target, *way)?, test.expect);
            if scene.evaluate(self.dry_run).decision == expected
                && other.evaluate(self.dry_run).decision.openness() > expected.openness()
            {
                scene = other;
            }
        }
        let (profile, request) = (scene.profile, &scene.request);
        if let Some(reason) = scene.blind_spots().first() {
            return Err(not_known(reason));
        }
        if request.http.is_none() && question.has_headers() && profile.protocol(request.port) == Protocol::Sniffed {
            return Err(QuestionError {
                message: format!("port {} is sniffed, so this is a TCP connection, which has no headers", request.port),
                remedy: "add a method, path or host".to_owned(),
            });
        }
        // Such a test would pass for the wrong reason if it expects a denial.
        if let Some(message) = service_port_mixup(catalog, target, scene.port) {
            return Err(QuestionError { message, remedy: "write the workload's port".to_owned() });
        }
        let evaluation = scene.evaluate(self.dry_run);
        if scene.has_proxy() {
            record_coverage(profile, &evaluation, &mut self.covered);
        }
        if let Some(second) = scene.second_hop(&evaluation, self.dry_run).filter(Scene::has_proxy) {
            record_coverage(second.profile, &second.evaluate(self.dry_run), &mut self.covered);
        }
        let passed = evaluation.decision == test.expect;
        Ok(TestResult {
            name: test.name.clone(),
            file: file.clone(),
            line: test.position.map(|position| position.line),
            passed,
            expected: test.expect,
            actual: evaluation.decision,
            enforcer: scene.enforcer_name(),
            via: scene.via.cloned(),
            unprotected: scene.unprotected(),
            notes: notes_on_port(catalog, target, scene.port).into_iter().chain(scene.doubts(&evaluation)).collect(),
            istio: scene.more_open_in_istio(evaluation.decision, self.dry_run),
            explanation: (!passed).then(|| Box::new(scene.explain(self.dry_run))),
        })
    }
}

/// A rule is covered by a request that reaches its stage and matches it.
fn record_coverage(profile: &Profile, evaluation: &Evaluation<'_>, covered: &mut HashSet<RuleId>) {
    let refusal = evaluation.stages.iter().find(|stage| matches!(stage.outcome, StageOutcome::Refuse(_)));
    let is_reached = |action| match refusal.map(|stage| stage.kind) {
        Some(StageKind::Connection | StageKind::Http) => false,
        Some(StageKind::Custom | StageKind::Token) => action == Action::Custom,
        Some(StageKind::Deny) => action != Action::Allow,
        Some(StageKind::Audit | StageKind::Allow | StageKind::SecondHop) | None => true,
    };
    for policy in profile.policies.iter().filter(|policy| is_reached(policy.action)) {
        let rules = policy.rules.iter().enumerate();
        let matching = rules.filter(|(_, rule)| evaluation.matcher.matches(policy.action, rule));
        covered.extend(matching.map(|(index, _)| rule_id(policy, index)));
    }
}
