# podman build -t zcbed .
# podman run --device /dev/net/tun --cap-add SYS_ADMIN --cap-add NET_ADMIN -v zcbed:/cache zcbed run
FROM docker.io/library/debian:12

# apt's lists stay: they name the mirror from which debian:SERIES is fetched.
COPY host-tools/install-packages /src/host-tools/
COPY host-tools/zcbed/packages.txt /src/host-tools/zcbed/
RUN /src/host-tools/install-packages venv run build debian inputs

COPY pyproject.toml README.md LICENSE /src/
COPY host-tools/zcbed /src/host-tools/zcbed
COPY guest-tests /src/guest-tests
COPY topologies /src/topologies
COPY vm /src/vm
RUN python3 -m venv /opt/zcbed && /opt/zcbed/bin/pip install --no-cache-dir /src

ENV PATH=/opt/zcbed/bin:$PATH XDG_CACHE_HOME=/cache
WORKDIR /work
ENTRYPOINT ["zcbed"]
