//! What HTTP clients see of the budget and the breaker.

use std::collections::HashSet;

use axum::body::Body;
use futures_util::stream;
use tokio::time::{Instant, sleep};
use tower_stampede::{CircuitBreaker, OriginBudget};

use crate::site::*;

#[tokio::test(start_paused = true)]
async fn a_shed_request_is_a_503_with_a_jittered_retry_after() {
    let site = Site::versions(
        usual().budget(OriginBudget::builder().max_concurrent(1).max_queue(0).build()).seed(7),
        200,
        &[],
    );
    let got = site.all((0..100).map(|key| request(&format!("/{key}"), &[]))).await;
    assert!(got[1..].iter().all(|got| got.status == 503 && got.cache_status() == "detail=shed"));
    let pauses: HashSet<_> =
        got[1..].iter().map(|got| got.header("retry-after").parse::<u8>().unwrap()).collect();
    assert_eq!(pauses, (2..=7).collect());
}

#[tokio::test(start_paused = true)]
async fn bypassed_requests_count_only_by_choice() {
    let budget = || OriginBudget::builder().max_concurrent(1).max_queue(1);
    for (budget, statuses, time) in
        [(budget(), [200; 3], WORK), (budget().count_bypassed(), [200, 200, 503], 2 * WORK)]
    {
        let site = Site::versions(usual().budget(budget.build()), 200, &[]);
        site.get().await;
        let began = Instant::now();
        let got = site.all((0..3).map(|_| request("POST /", &[]))).await;
        assert_eq!(
            (got.iter().map(|got| got.status).collect::<Vec<_>>(), began.elapsed()),
            (statuses.into(), time)
        );
        assert_eq!(
            site.get().await.cache_status(),
            "fwd=miss; stored",
            "a write still invalidates"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_stream_does_not_hold_the_budget() {
    let endless = |_, _: &_| {
        response(
            200,
            &[("content-type", "text/event-stream")],
            Body::from_stream(stream::pending::<Result<String, String>>()),
        )
    };
    let site =
        Site::new(usual().budget(OriginBudget::builder().max_concurrent(1).build()), endless);
    let mut open = Vec::new();
    for path in ["/a", "/a", "/b"] {
        open.push(site.open(request(path, &[])).await);
    }
    assert!(open.iter().all(|response| response.status() == 200));
}

#[tokio::test(start_paused = true)]
async fn server_errors_open_the_breaker_and_rate_limits_do_not() {
    for (status, last) in [(500, "detail=circuit-open"), (429, "fwd=miss"), (404, "fwd=miss")] {
        let site = Site::versions(usual().circuit_breaker(CircuitBreaker::default()), status, &[]);
        for key in 0..40 {
            site.send(&format!("/{key}"), &[]).await;
        }
        sleep(WORK).await;
        assert_eq!(site.get().await.cache_status(), last);
    }
}
