# The small install, as a server. Build it from the top of a clone:
#   docker build --file deploy/Dockerfile --tag eexit .
FROM python:3.13-slim AS build
COPY eexit /source/eexit
COPY deploy/small /source/deploy/small
RUN python -m venv /opt/eexit && /opt/eexit/bin/pip install --no-cache-dir /source/deploy/small

FROM python:3.13-slim
COPY --from=build /opt/eexit /opt/eexit
ENV PATH=/opt/eexit/bin:$PATH
RUN useradd --create-home --uid 10001 eexit
USER 10001
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# Inside a container, loopback cannot be reached from outside. What is exposed is decided by --publish.
ENTRYPOINT ["eexit", "serve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["/model"]
