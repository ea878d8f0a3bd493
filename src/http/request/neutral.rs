//! The closed list of request headers that do not tell callers apart. `docs/http.md` repeats it.

#[inline]
pub(super) fn is_neutral(name: &str) -> bool {
    is_client_header(name)
        || is_connection_header(name)
        || is_client_address(name)
        || is_trace_header(name)
}

/// What browsers say of themselves and of the fetch.
#[inline]
#[rustfmt::skip]
fn is_client_header(name: &str) -> bool {
    matches!(
        name,
        "user-agent" | "referer" | "accept-encoding" | "content-length" | "priority"
            | "upgrade-insecure-requests" | "dnt" | "sec-gpc" | "purpose" | "sec-purpose"
            | "sec-fetch-dest" | "sec-fetch-mode" | "sec-fetch-site" | "sec-fetch-user"
            | "sec-fetch-storage-access"
            | "save-data" | "device-memory" | "downlink" | "dpr" | "ect" | "rtt"
            | "viewport-width" | "width"
    ) || name.starts_with("sec-ch-")
}

/// Hop-by-hop headers (RFC 9110, 7.6.1), of requests and of responses.
#[inline]
#[rustfmt::skip]
pub(crate) fn is_connection_header(name: &str) -> bool {
    matches!(
        name,
        "connection" | "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade"
            | "http2-settings"
    )
}

/// Where the request came from, and by which proxies.
#[inline]
#[rustfmt::skip]
fn is_client_address(name: &str) -> bool {
    matches!(
        name,
        "x-forwarded-for" | "x-real-ip" | "x-client-ip" | "true-client-ip" | "via" | "cdn-loop"
            | "x-original-forwarded-for" | "cf-connecting-ip"
            | "cf-connecting-ipv6" | "fastly-client-ip" | "fly-client-ip"
            | "cloudfront-viewer-address" | "x-azure-clientip" | "x-azure-socketip"
            | "x-appengine-user-ip" | "x-vercel-forwarded-for" | "x-envoy-external-address"
    )
}

/// Request ids, timings and trace context, of requests and of responses.
#[inline]
#[rustfmt::skip]
pub(crate) fn is_trace_header(name: &str) -> bool {
    matches!(
        name,
        "x-request-id" | "request-id" | "x-correlation-id" | "correlation-id" | "x-trace-id"
            | "x-request-start" | "x-queue-start" | "x-timer" | "x-varnish"
            | "traceparent" | "tracestate" | "traceresponse" | "baggage" | "b3" | "uber-trace-id"
            | "sentry-trace" | "newrelic" | "elastic-apm-traceparent" | "grpc-trace-bin" | "sw8"
            | "x-amzn-trace-id" | "x-amzn-requestid" | "x-amz-request-id" | "x-amz-cf-id"
            | "x-cloud-trace-context" | "x-azure-ref" | "x-arr-log-id" | "x-ms-request-id"
            | "x-ms-client-request-id" | "cf-ray" | "fly-request-id" | "x-vercel-id" | "rndr-id"
            | "x-railway-request-id" | "x-kong-request-id" | "x-ot-span-context"
            | "grpc-timeout" | "grpc-previous-rpc-attempts"
            | "x-envoy-attempt-count" | "x-envoy-expected-rq-timeout-ms"
            | "x-envoy-upstream-service-time"
    ) || name.starts_with("x-b3-")
        || name.starts_with("x-datadog-")
}
