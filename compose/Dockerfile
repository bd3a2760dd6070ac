# Build from the repository's root: docker build -f compose/Dockerfile -t lowtide:local .
FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv && uv venv /opt/lowtide
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
# Dependencies come first, so that a change to the code keeps this layer. The CPU build of torch leaves CUDA out.
RUN uv pip install --python /opt/lowtide --no-cache --compile-bytecode --torch-backend cpu \
    --requirements pyproject.toml --extra kubernetes
COPY forecasting forecasting
COPY policies policies
COPY streams streams
RUN uv pip install --python /opt/lowtide --no-cache --compile-bytecode --no-deps .

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home lowtide
COPY --from=build /opt/lowtide /opt/lowtide
ENV PATH=/opt/lowtide/bin:$PATH \
    NUMBA_CACHE_DIR=/home/lowtide/numba \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /home/lowtide
EXPOSE 6066
ENTRYPOINT ["lowtide"]
CMD ["--help"]
