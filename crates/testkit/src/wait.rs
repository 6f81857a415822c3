use std::env;
use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// What a probe may answer: `true`, `Some` and `Ok` end the wait. The last `Err` is shown if time runs out.
pub trait Outcome {
    type Value;

    fn into_result(self) -> Result<Self::Value, String>;
}

impl Outcome for bool {
    type Value = ();

    fn into_result(self) -> Result<(), String> {
        self.then_some(()).ok_or_else(|| "false".to_owned())
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(|| "None".to_owned())
    }
}

impl<T, E: Debug> Outcome for Result<T, E> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// Polls `probe` until it succeeds, and panics if it never does.
pub async fn eventually<O: Outcome>(what: &str, mut probe: impl AsyncFnMut() -> O) -> O::Value {
    let deadline = Instant::now() + patience();
    let mut last_answer = "none".to_owned();
    let mut pause = FIRST_PAUSE;
    while Instant::now() < deadline {
        match timeout_at(deadline, probe()).await.map(Outcome::into_result) {
            Ok(Ok(value)) => return value,
            Ok(Err(answer)) => last_answer = answer,
            Err(_) => break,
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    panic!("waited {:?} in vain for: {what} (last answer: {last_answer})", patience());
}

/// Awaits `future`, and panics if it hangs.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(patience(), future).await.unwrap_or_else(|_| panic!("waited {:?} in vain for: {what}", patience()))
}

/// Generous, as only a failing test waits this long. `TESTKIT_PATIENCE_SECS` shortens it while debugging.
fn patience() -> Duration {
    let chosen = env::var("TESTKIT_PATIENCE_SECS").ok();
    Duration::from_secs(chosen.map_or(120, |text| text.parse().expect("TESTKIT_PATIENCE_SECS must be a whole number")))
}
