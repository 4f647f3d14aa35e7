# Untested: this image has not been built. See docs/operations.md.
FROM python:3.13-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml uv.lock README.md ./
COPY client/steerq client/steerq
COPY server server
RUN UV_PROJECT_ENVIRONMENT=/opt/steerq uv sync --frozen --no-default-groups --no-editable --compile-bytecode

FROM python:3.13-slim
COPY --from=build /opt/steerq /opt/steerq
RUN useradd --create-home steerq
USER steerq
# Off loopback it starts only with STEERQ_TLS_CERT and STEERQ_TLS_KEY, or with STEERQ_PLAINTEXT.
ENV PATH=/opt/steerq/bin:$PATH STEERQ_LISTEN=0.0.0.0:7477 STEERQ_HTTP_LISTEN=0.0.0.0:7478
EXPOSE 7477 7478
ENTRYPOINT ["steerq"]
CMD ["serve"]
