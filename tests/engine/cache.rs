//! What only function calls have: typed errors, errors that are answers, and conditional purges.

use std::io::{Error, ErrorKind};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Cache, CacheError, CircuitBreaker, CircuitState, OriginBudget};

use crate::rig::*;

fn not_found() -> Error {
    ErrorKind::NotFound.into()
}

fn kind<V>(result: &Result<V, CacheError<Error>>) -> Option<ErrorKind> {
    Some(result.as_ref().err()?.load_error()?.kind())
}

#[tokio::test(start_paused = true)]
async fn keys_are_borrowed_and_errors_keep_their_type() {
    #[derive(Debug, PartialEq)]
    struct NoErrorAtAll(u8);

    let cache = Cache::<String, u8>::builder().ttl(secs(60)).build();
    let failed =
        join_all((0..10).map(|_| cache.get_with("ann", || after(ms(5), Err(NoErrorAtAll(7))))))
            .await;
    assert!(
        failed.iter().all(|it| it.as_ref().unwrap_err().load_error() == Some(&NoErrorAtAll(7)))
    );
    let other_type = cache.get_with("ann", async || Err("unused")).await;
    assert_eq!((other_type, cache.stats().origin_calls), (Err(CacheError::Lost), 2));

    assert_eq!(cache.peek("bob"), None);
    assert_eq!(cache.get_with("bob", async || Ok::<_, ()>(1)).await, Ok(1));
    cache.insert("bob".into(), 2).await;
    assert_eq!(
        (cache.peek("bob"), cache.get_with("bob", async || Err(())).await),
        (Some(2), Ok(2))
    );
    sleep(secs(600)).await;
    assert_eq!((cache.peek("bob"), cache.stats().hits), (None, 1));
}

#[tokio::test(start_paused = true)]
async fn a_shed_call_says_so() {
    let budget = OriginBudget::builder().max_concurrent(1).max_wait(ms(10)).build();
    let cache = Cache::<u8, u8>::builder().budget(budget).build();
    let slow = || after(secs(1), Ok::<_, ()>(1));
    let (first, second) = tokio::join!(cache.get_with(&1, slow), cache.get_with(&2, slow));
    assert!(first.is_ok() && matches!(second, Err(CacheError::Shed(_))));
}

#[tokio::test(start_paused = true)]
async fn an_expected_error_replaces_a_deleted_row_and_spares_the_breaker() {
    let builder = || {
        Cache::<u32, u32>::builder()
            .ttl(secs(1))
            .stale_if_error(secs(3600))
            .circuit_breaker(CircuitBreaker::default())
    };
    for builder in [
        builder().expect_error(|_| not_found()),
        builder().expect_error_if(|it: &Error| it.kind() == ErrorKind::NotFound),
    ] {
        let cache = builder.build();
        cache.insert(0, 7).await;
        sleep(secs(10)).await;
        let failed = cache.get_with(&0, async || Err(Error::other("down"))).await;
        assert_eq!(failed.unwrap(), 7, "any other error is a failure");
        sleep(secs(10)).await;
        let service = cache.layer(service_fn(async |_| Err::<u32, _>(not_found())));
        for key in 0..200 {
            assert_eq!(
                kind(&cache.get_with(&key, async || Err(not_found())).await),
                Some(ErrorKind::NotFound)
            );
            assert!(
                service
                    .clone()
                    .oneshot(key + 200)
                    .await
                    .unwrap_err()
                    .downcast_ref::<Error>()
                    .is_some()
            );
        }
        assert_eq!(
            (cache.stats().circuit, cache.stats().failures),
            (Some(CircuitState::Closed), 1)
        );
        assert!(cache.get_with(&0, async || Err(Error::other("down"))).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_hot_missing_key_is_kept_for_a_moment_or_as_the_user_says() {
    let builder = || Cache::<u32, u32>::builder().ttl(secs(60)).expect_error(|_| not_found());
    for (builder, most) in [(builder(), 12), (builder().negative_ttl(secs(60)), 1)] {
        let cache = builder.build();
        for _ in 0..1000 {
            assert!(cache.get_with(&1, || after(ms(1), Err(not_found()))).await.is_err());
            sleep(ms(5)).await;
        }
        assert!(cache.stats().origin_calls <= most, "{:?}", cache.stats());
        cache.invalidate(&1).await.unwrap();
        assert_eq!(cache.get_with(&1, async || Ok::<_, Error>(1)).await.unwrap(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_that_finds_a_token_bad_fetches_one_more() {
    let (cache, origin) =
        (Cache::<(), String>::builder().ttl(secs(600)).build(), Origin::versions(ms(1)));
    for round in 1..20 {
        let caller = |_| {
            let (cache, service) = (cache.clone(), origin.service.clone());
            tokio::spawn(async move {
                let refused = format!("v{}", round - 1);
                let did = cache.invalidate_if(&(), |token| *token == refused).await.unwrap();
                (did, cache.get_with(&(), || service.oneshot(0)).await.unwrap())
            })
        };
        let retries = Vec::from_iter(join_all((0..100).map(caller)).await.into_iter().flatten());
        assert!(retries.iter().all(|(_, token)| *token == format!("v{round}")));
        assert_eq!(retries.iter().filter(|(did, _)| *did).count(), usize::from(round > 1));
    }
}

#[tokio::test]
async fn types_with_lifetimes_work_in_a_spawned_task() {
    let cache = Cache::<&'static str, &'static str>::builder().build();
    let load = async |keys: Vec<&'static str>| {
        Ok::<_, tower::BoxError>(Vec::from_iter(keys.into_iter().map(|key| (key, key))))
    };
    let loader = cache.batch_loader(load);
    let task = tokio::spawn(async move {
        let one = cache.get_with(&"a", async || Ok::<_, tower::BoxError>("a")).await.unwrap();
        let many = cache.get_many(["b"], load).await.unwrap()["b"];
        cache.invalidate_if(&"a", |it| it.is_empty()).await.unwrap();
        [
            one,
            many,
            loader.get(&"c").await.unwrap().unwrap(),
            loader.get_many(["d"]).await.unwrap()["d"],
        ]
    });
    assert_eq!(task.await.unwrap(), ["a", "b", "c", "d"]);
}
