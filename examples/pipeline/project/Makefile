primes: primes.c
